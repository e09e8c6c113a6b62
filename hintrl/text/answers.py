"""Finds the final answer in a response or a reference solution. Everything here takes linear time."""

import re
from typing import NamedTuple

_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\boxed +(?P<bare>[^\s${]+)|\\.|[{}]", re.DOTALL)
_AFTER_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S[^\n]*)")
_HEADING = re.compile(r"(\d+[.)] +|\*+)?[^\W\d]{2}")
NUMBER = re.compile(
    r"(?:(?<![\w)])[-−]\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+|/\d+)?"
)
_BRACED = r"\{(?:[^{}\n]|\{[^{}\n]{0,40}\}){1,60}\}"
_FACTOR = rf"\\[dt]?frac ?(?:{_BRACED} ?{_BRACED}|\d\d)|\\sqrt(?:\[\d\])?{_BRACED}|\\pi\b|√\d+|[¼-¾⅐-⅞π]"
_POWER = rf"\^(?:-?\d+|(?!\{{\\circ){_BRACED})"
_COORDINATE = r"[-−]?\d+(?:[./]\d+)?"
_POINT = rf"(?!\(\d{{1,3}}(?:,\d{{3}})+\))[(\[]{_COORDINATE}(?:, ?{_COORDINATE}){{1,9}}[)\]]"
# A whole quantity, so that no part of a point, fraction, root or power is taken for it. An index is skipped.
_QUANTITY = re.compile(
    rf"(?<=[a-zA-Z}}])[_^]\{{?\d+|({_POINT}|(?:{NUMBER.pattern}|(?:(?<![\w)])-)?(?:{_FACTOR}))"
    rf"(?: ?(?:{_FACTOR})| \d+/\d+\b|{_POWER}| ?(?:\\times|×) ?10(?=\^)){{0,6}})"
)
_ASKS_FOR_LINE = re.compile(r"""(?:["'“`]|\bform(?:at)?:? )Answer:""")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_ANSWER_LINE = re.compile(r"[\s*#]*(?i:(?:final )?answer)\**:[\s*]*(.*[^\s*])[\s*]*")
_STATES = re.compile(r"\banswer is\b[\s*:]*", re.IGNORECASE)
_SENTENCE = re.compile(r".{0,1000}?(?=[.!][\"”*]*(?:\s|$)|$)", re.MULTILINE)
_WORD = re.compile(r"(?<![\\a-z])[a-z]{2,}")
_JOINING = {"and", "or", "also", "maybe", "perhaps", "possibly", "the", "answer", "is", "it", "be", "could"}
_CORRECTING = {"wait", "actually", "rather", "wrong", "mistake", "no", "not", "instead", "correction"}
LONGEST_LINK = 80


class Box(NamedTuple):
    start: int
    end: int
    content: str


def boxes(text: str) -> list[Box]:
    """The boxes that close and hold something, in order. Of nested ones, the innermost."""
    found: list[Box] = []
    opened: list[re.Match[str]] = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token["bare"]:
            found.append(Box(*token.span(), token["bare"].rstrip(".")))
        elif token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (start := opened.pop())["box"]:
            holds_another = bool(found) and found[-1].start > start.start()
            if not holds_another and (content := text[start.end() : token.start()].strip()):
                found.append(Box(start.start(), token.end(), content))
    return found


def after_thinking(text: str) -> str:
    """Thinking that never ends holds no answer either."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def final_answers(text: str) -> list[str]:
    """The last box with any that are offered beside it, or else what follows `####`."""
    text = after_thinking(text)
    if found := boxes(text):
        return _offered_together(text, found)
    end = len(text.rstrip())
    for mark in reversed(list(_AFTER_HASHES.finditer(text))):
        if mark.end() >= end or not _HEADING.match(mark[1]):  # Markdown has #### headings
            return [mark[1].strip()]
    return []


def response_answers(text: str, asked: str = "", extract: str = "boxed") -> list[str]:
    """A response's final answers; else those in `<answer>` tags; else what `extract` allows, as `reward.extract`.

    Tags, or a last line `Answer: ...`, come first if the text that it was `asked` calls for them.
    """
    text = after_thinking(text)
    if _ASKS_FOR_LINE.search(asked) and (line := _ANSWER_LINE.fullmatch(text.rstrip().rpartition("\n")[2][:1000])):
        return final_answers(line[1]) or [line[1]]
    tags = [Box(*tag.span(), tag[1].strip()) for tag in _TAGGED.finditer(text) if tag[1].strip()]
    tagged = [answer for content in _offered_together(text, tags) for answer in final_answers(content) or [content]]
    if tagged and "<answer>" in asked:
        return tagged
    marked = final_answers(text) or tagged
    if marked or extract == "boxed":
        return marked
    if extract == "stated":
        return _stated(text)
    return list(filter(None, _QUANTITY.findall(text)))[-1:]


def _stated(text: str) -> list[str]:
    """The rest of the sentence after the last "answer is", if there is any."""
    *before, after = _STATES.split(text)
    sentence = _SENTENCE.match(after) if before else None
    answer = sentence[0].strip(' *"“”') if sentence else ""
    return [answer] if answer else []


def _offered_together(text: str, found: list[Box]) -> list[str]:
    """The content of the last box, after that of the boxes that are linked to it."""
    first = len(found) - 1
    while first > 0 and _links(text[found[first - 1].end : found[first].start]):
        first -= 1
    return [box.content for box in found[first:]]


def _links(between: str) -> bool:
    """Whether the text between two boxes offers them together, as "or" does. A correction or more working does not."""
    if len(between) > LONGEST_LINK:
        return False
    words = set(_WORD.findall(between.lower()))
    if words & _CORRECTING:
        return False
    return bool(words & {"or", "alternatively"}) or (words <= _JOINING and not ("\n\n" in between and words))
