"""What kind a gold answer is. That fixes how every response is compared with it, and no response has a say."""

import functools
import re
from collections.abc import Collection

from hintrl.grading.questions import asks_for_several
from hintrl.grading.text import undressed
from hintrl.grading.units import UNITS, split_unit
from hintrl.records import Problem

FEWEST_GOLDS = 4  # from which a file says anything of itself
USUAL_SHARE = 0.75
_LATEX = re.compile(r"\\[a-zA-Z{(\[%$!,]|^\$.*\$|\^\{", re.DOTALL)
_FUNCTIONS = "sqrt|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|exp|log|ln|abs|pi|infinity|inf|oo"
_MATHS_WORD = re.compile(rf"(?<![a-zA-Z])(?:{_FUNCTIONS}|and|or|percent)(?![a-zA-Z])")
_E_NOTATION = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+(?![\w.])")
_MIXED_NUMBER = re.compile(r"(?<![\d.])\d+ \d+/\d+")
_MATHS_SIGNS = re.compile(r"[-+*/^=<>!|_.,;:%$'()\[\]{}\s\w°²³√×−·±≤≥≠∞∪∩∅¼-¾⅐-⅞\uff01-\uff5e]*")
_OPERATOR = re.compile(r"[+*/^=√×·²³]|<(?!-)|(?<!-)>|\d ?[-−]|[-−] ?\d| [-−] ")
_NUMBERS_IN_A_ROW = re.compile(r"\s*-?[\d.]+(?:\s+-?[\d.]+)+\s*")
_CODE = re.compile(r"-?[a-zA-Z\d]*[a-zA-Z]\d[a-zA-Z\d]*|-?0[a-zA-Z][a-zA-Z\d]+")  # D5, 0x2f1, 0xff
_DATE_OR_TIME = re.compile(
    r"\d{4}-\d\d-\d\d|\d+/\d+/\d{4}|^\d+/\d+/\d+$|^\d\d?(?::\d\d)+(?:\.\d+)?(?: ?[AaPp]\.?[Mm]\.?)?$"
)
# Golds are simplified, so nobody means a subtraction by 1811-1815 or 4-2.
_AMOUNT = r"\$?\d+(?:,\d{3})*(?:\.\d+)?%?"
_RANGE = re.compile(rf"{_AMOUNT}(?: ?[-–—]{{1,2}} ?{_AMOUNT})+(?: [^\W\d]{{2,}}\.?)*\.?")
_NUMBER_AND_WORDS = re.compile(r"[\d,.]+°? +([^\W\d][^\d()\\]*)")
# After a number these are part of the answer, and no unit that could be left out.
_QUALIFIERS = {
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
    *("north", "south", "east", "west", "northeast", "northwest", "southeast", "southwest", "left", "right"),
    *("bc", "bce", "ad", "ce", "ago", "before", "after", "above", "below", "clockwise", "counterclockwise"),
}
_MONOMIAL = re.compile(r"-?[1-9]\d*(?!(?:st|nd|rd|th|am|pm)$)(?:([a-z])(?![a-z]*\1)){2,3}")
_QUOTED = re.compile(r"(?:^|[\[({,:] ?)'")


def kind_of(problem: Problem) -> str:
    """code, choice, maths or text."""
    if problem.tests:
        return "code"
    if problem.choices:
        return "choice"
    is_numeral = _MONOMIAL.fullmatch(problem.answer) and re.search(r"(?i)\b(?:hex|base\b)", problem.question)
    return problem.kind or ("maths" if is_maths(problem.answer) and not is_numeral else "text")


@functools.lru_cache(maxsize=2**16)
def is_maths(gold: str) -> bool:
    """Whether it is LaTeX, a number with or without a unit, or a formula. In doubt it is text, which accepts less."""
    plain = undressed(gold).strip("$ ")
    if _RANGE.fullmatch(plain) or _is_number_in_a_name(plain):
        return False
    if _LATEX.search(gold) or _MONOMIAL.fullmatch(gold):
        return True
    if "\n" in gold or is_a_string_of_symbols(gold) or _DATE_OR_TIME.search(gold) or _QUOTED.search(gold):
        return False
    if split_unit(gold.rstrip("."), is_gold=True)[1]:
        return True
    formula = _MATHS_WORD.sub("#", _E_NOTATION.sub("1", _MIXED_NUMBER.sub("1", gold)))
    if not _MATHS_SIGNS.fullmatch(formula.replace("#", "")) or gold.count("#") or re.search(r"\d\s+\d|->", formula):
        return False
    words = re.findall(r"[^\W\d_²³¼-¾⅐-⅞]+", formula)
    if _OPERATOR.search(formula):
        return all(len(word) <= 3 for word in words)  # a product, such as mgh
    if re.search(r"\d", formula):
        return all(len(word) == 1 for word in words)
    return len(gold) == 1 or (not words and bool(re.search(r"[#∞∅¼-¾⅐-⅞]", formula)))


def _is_number_in_a_name(gold: str) -> bool:
    """Whether the words after a number make it a date, a bearing or a title, as in `9 April` and `7 Bridges`."""
    match = _NUMBER_AND_WORDS.fullmatch(gold)
    words = re.findall(r"[^\W\d]+", match[1].replace(".", "")) if match else []
    proper = [word.lower() for word in words if word.istitle() and len(word) > 2]
    is_named = any(word not in UNITS and word.removesuffix("s") not in UNITS for word in proper)
    return is_named or any(word.lower() in _QUALIFIERS for word in words)


def is_a_string_of_symbols(text: str) -> bool:
    """Whether an answer is a string of symbols, such as `3 1 4 2` or `0x21`.

    A parser of maths would read them as a sum and a product.
    """
    if _NUMBERS_IN_A_ROW.fullmatch(text):
        return True
    return bool(_CODE.fullmatch(text)) and not (_E_NOTATION.fullmatch(text.lstrip("-")) or _MATHS_WORD.search(text))


def usual_kind(golds: Collection[str]) -> str:
    """The kind that most of a file's distinct golds have, maths or text. It is "" if the file is mixed."""
    maths = sum(map(is_maths, golds))
    if len(golds) < FEWEST_GOLDS or max(maths, len(golds) - maths) < USUAL_SHARE * len(golds):
        return ""
    return "maths" if 2 * maths > len(golds) else "text"


def could_be(kind: str, gold: str, question: str) -> bool:
    """Whether a gold that looks like the other kind could be of this one.

    In a quiz, `9/11` is a name. Among maths, `mgh` is a product if its question has those variables.
    """
    if kind == "maths":
        is_product = re.fullmatch("[a-z]{2,4}", gold) and all(re.search(rf"\b{x}\b", question) for x in gold)
        return bool(is_product) and not asks_for_several(question)
    value = split_unit(gold.rstrip("."), is_gold=True)[0]
    return is_maths(gold) and not _LATEX.search(gold) and not re.fullmatch(r"-?\$?[\d,]*\.?\d+%?", value)
