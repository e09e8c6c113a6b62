"""Whether two answers are the same text. Order counts, and so do lines. Spacing and LaTeX's dress do not."""

import re
from collections.abc import Sequence

_DRESS = re.compile(r"\\(?:text(?:bf|it|tt|rm)?|math(?:rm|bf|tt|it)|mbox)\s*\{((?:[^{}]|\\[{}])*)\}")
_TABLE_ENDS = re.compile(r"\\begin\{array\}\{[^{}]*\}|\\(?:begin|end)\{(?:array|[pbv]?matrix)\}")
_SPACING = re.compile(r"\\[ ,;!]|\\q?quad\b|\\left\b|\\right\b")
_QUOTED_ITEM = r"""(?:'[^'\n]*'|"[^"\n]*")"""
_QUOTED_LIST = re.compile(rf"\[\s*{_QUOTED_ITEM}(?:\s*,\s*{_QUOTED_ITEM})*\s*\]")
_PIECE = re.compile(r"\w+|\S")


def matches(gold: str, answers: Sequence[str]) -> bool:
    """Several answers are one if they are the same. Otherwise they are a list, which a hedge fails."""
    return all(equal(gold, answer) for answer in answers) or equal(gold, ", ".join(answers))


def equal(gold: str, answer: str) -> bool:
    spellings = [answer, _undressed(answer)]
    spellings.append(spellings[-1].strip("$*` ").removesuffix("."))
    spellings += [without_quotes(spelling) for spelling in spellings]
    keeps_case = _case_matters(gold)
    wanted = {_lines(spelling, keeps_case) for spelling in (gold, without_quotes(gold), gold.removesuffix("."))}
    return any(_lines(spelling, keeps_case) in wanted for spelling in spellings if spelling.strip())


def canonical(answer: str) -> str:
    """A key that equal answers share, for a majority vote."""
    return "\n".join(map(" ".join, _lines(without_quotes(_undressed(answer)), _case_matters(answer))))


def without_quotes(text: str) -> str:
    """A quoted string's content, or the items of a list of them, as the reader gives such a list."""
    text = text.strip()
    if _QUOTED_LIST.fullmatch(text) or re.fullmatch(_QUOTED_ITEM, text):
        return ", ".join(item[1:-1] for item in re.findall(_QUOTED_ITEM, text))
    return text


def _undressed(text: str) -> str:
    text = _DRESS.sub(r"\1", text)
    if _TABLE_ENDS.search(text):
        text = _TABLE_ENDS.sub("", text).replace("&", " ")
    text = _SPACING.sub(" ", text.replace("\\\\", "\n"))
    return re.sub(r"\\([{}_&#%$])", r"\1", text)


def _case_matters(gold: str) -> bool:
    """Whether letter case counts in a gold, as it does in `aB` and `x X`. `East` is the same word as `east`."""
    words = set(re.findall(r"[^\W\d_]+", gold))
    is_mixed = any(word not in (word.lower(), word.upper(), word.capitalize()) for word in words)
    return is_mixed or len({word.casefold() for word in words}) < len(words)


def _lines(text: str, keeps_case: bool) -> tuple[tuple[str, ...], ...]:
    text = text if keeps_case else text.casefold()
    return tuple(tuple(_PIECE.findall(line)) for line in text.splitlines() if line.strip())
