"""Multiple-choice rows: options in a column, in a column each, or inside the question."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from hintrl.data.columns import Ambiguous, Fields, Unusable, as_text, normal_name, structured
from hintrl.support.seeding import derive_seed

Choices = tuple[tuple[str, str], ...]  # (label, text)

_LETTERED = re.compile(r"\(([A-Z])\)[:.]?|^[ \t]*([A-K])[.):][ \t]", re.MULTILINE)
_NUMBERED = re.compile(r"^\(([1-9])\):", re.MULTILINE)
# Looser marks, which count only as a run from the first label.
_RUN_OF_LETTERS = re.compile(r"(?<![^\s,;])\(?([A-K])[.):．]\s*|(?<![^\s,])([a-kA-K]) \) ")
_RUN_OF_NUMBERS = re.compile(r"^[ \t]*\(?([1-9])[.)][ \t]+", re.MULTILINE)
_ASKS_FOR_VALUE = re.compile(r"\b(?:how many|the number of|find|compute)\b", re.IGNORECASE)
_GOLD_LABEL = re.compile(r"\(?([A-Z])(?: ?[.):]\.?\s*(.*))?", re.DOTALL)
_OWN_LABEL = re.compile(r"\(?([A-Za-z]) ?[.):]\s*(.+)", re.DOTALL)


def listed_options(fields: Fields) -> Choices:
    """The options that a row holds apart from its question."""
    value = structured(fields.find("choices")[1])
    if value is None and _has_option_columns(fields):
        value = {letter: fields[letter] for letter in "abcdefghij" if fields[letter] is not None}
    if value is None:
        return ()
    if isinstance(value, str) and (run := _run(_RUN_OF_LETTERS, value, "A", fewest=2)):
        return run
    if isinstance(value, Mapping) and {"text", "label"} <= set(value):
        pairs = list(zip(value["label"], value["text"], strict=False))
    elif isinstance(value, Mapping):
        pairs = [(label, text) for label, text in value.items() if text is not None]
    elif isinstance(value, list | tuple) and len(value) <= len(string.ascii_uppercase):
        pairs = list(zip(string.ascii_uppercase, value, strict=False))
        if all(isinstance(option, Mapping) for option in value):
            pairs = [_labelled(option, letter) for letter, option in pairs]
    else:
        raise Unusable("the options are not a list of at most 26")
    while pairs and as_text(pairs[-1][1]) == "N/A":  # MMLU-Pro pads to ten
        pairs.pop()
    options = tuple((str(label).upper(), as_text(text)) for label, text in pairs)
    own = [match for label, text in options if (match := _OWN_LABEL.fullmatch(text)) and match[1].upper() == label]
    return tuple((match[1].upper(), match[2]) for match in own) if len(own) == len(options) > 1 else options


def _labelled(option: Mapping[str, Any], letter: str) -> tuple[Any, Any]:
    """The label and the text of `{"label": "A", "text": "slate"}` or `{"A": "slate"}`. It defaults to `letter`."""
    filled = {normal_name(name): value for name, value in option.items() if value is not None}
    if len(filled) == 1 and len(next(iter(filled))) == 1:
        return next(iter(filled.items()))
    texts = [filled[name] for name in ("text", "content", "value", "option", "answer") if name in filled]
    if len(texts) != 1:
        raise Unusable("an option is a record with no one field for its text")
    labels = (as_text(filled.get(name)) for name in ("label", "key", "letter", "id"))
    return next((label for label in labels if len(label) == 1), letter), texts[0]


def _has_option_columns(fields: Fields) -> bool:
    """Columns a and b may as well be a problem's operands."""
    if fields["b"] is None or "a" not in fields or "answer" not in fields:
        return False
    label = as_text(fields["answer"]).strip("().").lower()
    return (len(label) == 1 and label.isalpha() and fields[label] is not None) or {"A", "B", "C"} <= set(fields.row)


def _run(pattern: re.Pattern[str], text: str, first: str, fewest: int = 3) -> Choices:
    """The options at the end of a text, if their labels count up from `first`."""
    marks: list[re.Match[str]] = []
    for mark in pattern.finditer(text):
        label = mark[mark.lastindex or 0].upper()
        if label == first:
            marks = [mark]
        elif marks and ord(label) == ord(first) + len(marks):
            marks.append(mark)
    ends = [mark.start() for mark in marks[1:]] + [len(text)]
    texts = [text[mark.end() : end].strip().rstrip(",;").strip() for mark, end in zip(marks, ends, strict=False)]
    return tuple((chr(ord(first) + n), x) for n, x in enumerate(texts)) if len(texts) >= fewest and all(texts) else ()


def shuffled_options(fields: Fields, question: str) -> tuple[Choices, str]:
    """The options and the right label of a row in GPQA's layout.

    The order follows from the question alone, so it is the same in every run and subset.
    """
    texts = [as_text(fields[name]) for name in ("correct_answer", *(f"incorrect_answer_{n}" for n in (1, 2, 3)))]
    if not all(texts):
        raise Unusable("an option is empty")
    order = sorted(range(4), key=lambda index: derive_seed("options", question, index))
    return tuple(zip("ABCD", (texts[index] for index in order), strict=True)), "ABCD"[order.index(0)]


def inline_options(question: str, answer: str) -> Choices:
    """Options written into the question, if the answer is the label of one."""
    if len(answer) != 1:
        return ()
    marks = list((_NUMBERED if answer.isdigit() else _LETTERED).finditer(question))
    ends = [mark.start() for mark in marks[1:]] + [len(question)]
    options = {m[m.lastindex or 0]: question[m.end() : end].strip() for m, end in zip(marks, ends, strict=False)}
    if len(options) > 1 and answer in options:
        return tuple(options.items())
    run = _run(_RUN_OF_NUMBERS, question, "1") if answer.isdigit() else _run(_RUN_OF_LETTERS, question, "A")
    # Numbered conditions or statements are followed by a question, or their count is asked for.
    if answer.isdigit() and (any(re.search(r"[\n?]", text) for _, text in run) or _ASKS_FOR_VALUE.search(question)):
        return ()
    return run if answer in dict(run) else ()


def options_in_question(question: str, answer: str, by_text: bool) -> tuple[Choices, str]:
    """Its options and the answer's label, or none and the answer. With `by_text`, that may be an option's text."""
    if options := inline_options(question, answer):
        return options, answer
    labelled = _GOLD_LABEL.fullmatch(_undressed(answer))
    options = inline_options(question, labelled[1] if labelled else "A") if labelled or by_text else ()
    label = label_in(options, answer)
    if by_text and not label:
        spelt = [label for label, text in options if _bare(text) == _bare(answer)]
        label = spelt[0] if len(spelt) == 1 else ""
    return (options, label) if label else ((), answer)


def label_in(options: Choices, answer: str) -> str:
    """The label of an answer such as `(B)` or `B. 6`. "" if it has none, or if its text is not that option's."""
    labelled = _GOLD_LABEL.fullmatch(_undressed(answer))
    if not labelled or labelled[1] not in dict(options):
        return ""
    said = _bare(labelled[2] or "")
    listed = _bare(dict(options)[labelled[1]])
    is_last = labelled[1] == options[-1][0]  # it runs on to the question's end
    return labelled[1] if not said or listed == said or (is_last and listed.startswith(said)) else ""


def _undressed(text: str) -> str:
    return re.sub(r"\\(?:text|textbf|mathrm)\s*\{([^{}]*)\}", r"\1", text).replace("\\ ", " ").strip("$ ")


def _bare(text: str) -> str:
    """An option's text, to compare: without spacing, LaTeX's dress, or what stands between it and the next."""
    return re.sub(r"\\(?:q?quad|textbf|text|mathrm)\b|\\ |[\s${}]", "", text).rstrip(".,;").casefold()


def with_options(question: str, options: Choices) -> str:
    if dict(inline_options(question, options[0][0])).keys() == dict(options).keys():
        return question
    return "\n".join([question, "", *(f"({label}) {text}" for label, text in options)])


def numbers_are_indices(rows: Sequence[tuple[Choices, str]]) -> bool:
    """Whether answers such as 2 count the options from 0, or spell one. One row cannot tell; the file can."""
    rows = [(options, answer) for options, answer in rows if answer.isdecimal() and answer not in dict(options)]
    as_indices = [options[int(answer)][1] if int(answer) < len(options) else None for options, answer in rows]
    if not all(answer in dict(options).values() for options, answer in rows):
        if None in as_indices and all(0 < int(answer) <= len(options) for options, answer in rows):
            raise Ambiguous("the answers seem to count the options from 1. Count from 0, or give letters")
        return True
    if None not in as_indices and as_indices != [answer for _, answer in rows]:
        raise Ambiguous("each answer could be an option's text or its index from 0. Give letters")
    return False


def answer_label(options: Choices, answer: str, indices: bool) -> str:
    labels = [label for label, _ in options]
    if (label := answer.strip("().").upper()) in labels:
        return label
    if indices and answer.isdecimal() and int(answer) < len(options):
        return labels[int(answer)]
    if len(spelt := [label for label, text in options if text == answer]) == 1:
        return spelt[0]
    if label := label_in(options, answer):
        return label
    raise Unusable(f"the answer {answer[:40]!r} names no single one of the {len(options)} options")
