"""What a question says about the form of its answer."""

import itertools
import re
from collections.abc import Sequence

MOST_NAMES = 6  # each order of them is looked for
_ASKS = r"find|determine|compute|calculate|solve|what|which values?|(?-i:Which)"
_LAST_ASKING = re.compile(rf".*\b(?=(?:{_ASKS})\b)", re.IGNORECASE)
_MEMBERS = (
    r"roots|solutions|zeros|zeroes|factors|divisors|eigenvalues|pairs|triples|set|possibilities|possible \w+s"
    r"|values of \W*\w+\W* (?:for which|such that|that|do|does|is|are|will|satisfy\w*)"
    r"|\w+s (?:that )?satisfy"
)
_ASKS_FOR_ALL = re.compile(
    rf"\b(?:{_ASKS}|list|enter|give|name|identify|state|write down)(?:, with proof,)?(?: is| are)? "
    rf"(?:all|every|another|their \w+s[.?]|(?:the|these) (?:two|three|ten) \w+"
    rf"|(?:(?!of |and )[\w-]+ ){{0,3}}(?:other|{_MEMBERS})\b)"
    r"|\bsolve\b|\bin any order\b|\b[a-z]{3,}\(s\)",
    re.IGNORECASE,
)
# Then a list holds its possible values.
_ASKS_FOR_ONE_QUANTITY = re.compile(
    r"\w+ (?:is )?(?:the value of )?(?:\$[^$,]*\$|[a-z]\b) ?(?:[.?]|such that|so that|if\b|when\b|given\b)"
)
_ASKS_FOR_ORDER = re.compile(
    r"\bsort\b|\b(?:ascending|descending|increasing|decreasing|that|this) order\b"
    r"|\bfrom (?:the )?(?:least|smallest|lowest|greatest|largest|highest) to\b",
    re.IGNORECASE,
)
_NAMES_UNKNOWNS = re.compile(r"\bsystem of\b|^(?:[a-z]{2,} ){1,3}\W*[a-z]\W*(?:, ?\W*[a-z]\W*)* and \W*[a-z]\b")
_ASKS_FOR_SEVERAL = re.compile(
    r"\b(?:sort|arrange|rank|order|reverse|list|enumerate|all|both|each|every|respectively)\b"
    r"|\b(?:what|which|who) (?:are|were)\b"
    r"|\b(?:name|give|which|what)(?: the)? (?:two|three|four|five|[2-9]|(?!was|has|does)\w+[a-rtv-z]s)\b"
    r"|\bname the \w+ \w+[a-rtv-z]s\b",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"[.?]\s+(?=[A-Z])")


def order_counts(question: str, gold: str) -> bool:
    """Whether the items of a gold's list must come in its order.

    They need not where the question asks for all values or a set, or where there is no question.
    """
    question = " ".join(question.split())
    if not re.search(r"\w", question):
        return False
    last_asking = _LAST_ASKING.match(question)
    asking = last_asking.end() if last_asking else 0  # what comes before it only sets the scene
    sentence = max((end.end() for end in _SENTENCE_END.finditer(question, 0, asking + 1)), default=0)
    if _ASKS_FOR_ORDER.search(question, sentence):
        return True
    cue = _ASKS_FOR_ALL.search(question, asking)
    if not cue:
        asks_twice = _LAST_ASKING.match(question[:asking])
        return bool(asks_twice) or not _ASKS_FOR_ONE_QUANTITY.match(question, asking)
    rest = question[cue.end() :].lstrip()
    is_system = cue[0].lower() == "solve" and re.search(r"=.*(?:\band\b|,|\\\\).*=", rest)
    lists_points = gold.lstrip("$ ").startswith(("(", "\\left("))
    return bool(is_system or _NAMES_UNKNOWNS.search(rest)) and not lists_points


def asks_for_several(question: str) -> bool:
    """Whether a list of words could be one answer to it, of which every item is needed."""
    return bool(_ASKS_FOR_SEVERAL.search(question))


def asks_for_expression(question: str, expression: str) -> bool:
    """Whether a question asks for the value of an expression, as "Find p + q." does. One in an equation is given."""
    spaced = r"\s*".join(map(re.escape, "".join(_symbols(expression).split())))
    return bool(re.search(rf"(?<![-+*/^=\w\\])(?<![-+*/^=] ){spaced}(?!\w|\s*[-+*/^=<>])", _symbols(question)))


def order_of_names(question: str, names: Sequence[str]) -> list[int]:
    """The places of the names in the order in which the question lists them. If it does not, they stay as they are."""
    text = _symbols(question).replace(" ", "")
    plain = [re.escape(_symbols(name).replace(" ", "")) for name in names]
    orders = itertools.permutations(range(len(names))) if len(names) <= MOST_NAMES else ()
    listed = (order for order in orders if re.search("(?:,and|,|and)".join(plain[n] for n in order), text))
    return list(next(listed, range(len(names))))


def _symbols(text: str) -> str:
    return re.sub(r"\\left|\\right|\\[()\[\],;! ]|[${}]", "", text)
