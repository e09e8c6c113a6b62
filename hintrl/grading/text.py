"""Whether two answers are the same text. Order counts, and so do lines. Spacing and LaTeX's dress do not."""

import re
import unicodedata
from collections.abc import Sequence

_DRESS = re.compile(r"\\(?:text(?:bf|it|tt|rm)?|math(?:rm|bf|tt|it)|mbox)\s*\{((?:[^{}]|\\[{}])*)\}")
_TABLE_ENDS = re.compile(r"\\begin\{array\}\{[^{}]*\}|\\(?:begin|end)\{(?:array|[pbv]?matrix)\}")
_SPACING = re.compile(r"\\[ ,;!]|\\q?quad\b|\\left\b|\\right\b")
_QUOTED_ITEM = r"""(?:'[^'\n]*'|"[^"\n]*")"""
_QUOTED_LIST = re.compile(rf"\[\s*{_QUOTED_ITEM}(?:\s*,\s*{_QUOTED_ITEM})*\s*\]")
_PIECE = re.compile(r"\w+|\S")
_PUNCTUATION = str.maketrans("‘’ʼ“”‐‑–—−", "'''\"\"-----")
_AFTER_ARTICLE = re.compile(r"(?i:the|an?) ([^\W\d_]{3,}(?:[ '-][^\W\d_]+){0,3})\.?")
_NAME_WITH_CAPITAL = re.compile(r"(?:[A-Z][a-z]*|[a-z])(?:[A-Z][a-z]{2,})+")  # McRae, iPhone
_ASKS_ABOUT_CASE = re.compile(
    r"(?:upper|lower|camel|pascal|title|letter)[- ]?case|capitali[sz]e\b|(?:swap|change|flip)(?: the)? case", re.I
)


def matches(gold: str, answers: Sequence[str], question: str = "") -> bool:
    """Several answers are one if they are the same. Otherwise they are a list, which a hedge fails."""
    keeps_case = bool(_ASKS_ABOUT_CASE.search(question))
    return all(equal(gold, answer, keeps_case) for answer in answers) or equal(gold, ", ".join(answers), keeps_case)


def equal(gold: str, answer: str, keeps_case: bool = False) -> bool:
    gold = plain_punctuation(gold)
    answer = plain_punctuation(answer)
    golds = [gold, without_quotes(gold), gold.removesuffix("."), undressed(gold)]
    golds += re.findall(r"\A\$([^$]+)\$\Z", golds[-1])
    answers = [answer, undressed(answer)]
    answers.append(answers[-1].strip("$*` ").removesuffix("."))
    answers += [without_quotes(spelling) for spelling in answers]
    keeps_case = keeps_case or _case_matters(gold)

    def any_same(ours: Sequence[str], theirs: Sequence[str]) -> bool:
        wanted = {_lines(spelling, keeps_case) for spelling in ours}
        return any(_lines(spelling, keeps_case) in wanted for spelling in theirs if spelling.strip())

    return any_same(golds + _without_article(golds), answers) or any_same(golds, _without_article(answers))


def plain_punctuation(text: str) -> str:
    """The text with straight quotes, one kind of dash, and each accent joined to its letter."""
    return re.sub(r"(?<=\d)--(?=\d)", "-", unicodedata.normalize("NFC", text).translate(_PUNCTUATION))


def canonical(answer: str) -> str:
    """A key that equal answers share, for a majority vote."""
    plain = without_quotes(undressed(plain_punctuation(answer)))
    return "\n".join(map(" ".join, _lines(plain, _case_matters(answer))))


def without_quotes(text: str) -> str:
    """A quoted string's content, or the items of a list of them, as the reader gives such a list."""
    text = text.strip()
    if _QUOTED_LIST.fullmatch(text) or re.fullmatch(_QUOTED_ITEM, text):
        return ", ".join(item[1:-1] for item in re.findall(_QUOTED_ITEM, text))
    return text


def undressed(text: str) -> str:
    """The text without LaTeX's fonts, spacing and escapes."""
    text = _DRESS.sub(r"\1", text)
    if _TABLE_ENDS.search(text):
        text = _TABLE_ENDS.sub("", text).replace("&", " ")
    text = _SPACING.sub(" ", text.replace("\\\\", "\n"))
    return re.sub(r"\\([{}_&#%$])", r"\1", text)


def _without_article(spellings: Sequence[str]) -> list[str]:
    """What follows "the" or "a", of the spellings that are a short name."""
    return [match[1] for spelling in spellings if (match := _AFTER_ARTICLE.fullmatch(spelling))]


def _case_matters(gold: str) -> bool:
    """Whether letter case counts in a gold, as it does in `aB` and `x X`. It does not in a name or a title."""
    words = {word for word in re.findall(r"[^\W\d_]+", gold) if not _NAME_WITH_CAPITAL.fullmatch(word)}
    is_mixed = any(word not in (word.lower(), word.upper(), word.capitalize()) for word in words)
    is_prose = any(len(word) > 3 for word in words)
    return is_mixed or (not is_prose and len({word.casefold() for word in words}) < len(words))


def _lines(text: str, keeps_case: bool) -> tuple[tuple[str, ...], ...]:
    text = text if keeps_case else text.casefold()
    return tuple(tuple(_PIECE.findall(line)) for line in text.splitlines() if line.strip())
