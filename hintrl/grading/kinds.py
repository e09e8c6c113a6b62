"""What kind a gold answer is. That is decided from the gold alone, and fixes how every response is compared with it."""

import functools
import re

from hintrl.grading.units import split_unit
from hintrl.records import Problem

_LATEX = re.compile(r"\\[a-zA-Z{(\[%$!,]|^\$.*\$|\^\{", re.DOTALL)
_FUNCTIONS = "sqrt|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|exp|log|ln|abs|pi|infinity|inf|oo"
_MATHS_WORD = re.compile(rf"(?<![a-zA-Z])(?:{_FUNCTIONS}|and|or|percent)(?![a-zA-Z])")
_E_NOTATION = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+(?![\w.])")
_MIXED_NUMBER = re.compile(r"(?<![\d.])\d+ \d+/\d+")
_MATHS_SIGNS = re.compile(r"[-+*/^=<>!|_.,;:%$'()\[\]{}\s\w°²³√×−·±≤≥≠∞∪∩∅¼-¾⅐-⅞\uff01-\uff5e]*")
_OPERATOR = re.compile(r"[+*/^=√×·²³]|<(?!-)|(?<!-)>|\d ?[-−]|[-−] ?\d| [-−] ")
_NUMBERS_IN_A_ROW = re.compile(r"\s*-?[\d.]+(?:\s+-?[\d.]+)+\s*")
_CODE = re.compile(r"-?[a-zA-Z\d]*[a-zA-Z]\d[a-zA-Z\d]*|-?0[a-zA-Z][a-zA-Z\d]+")  # D5, 0x2f1, 0xff
_DATE_OR_TIME = re.compile(r"\d{4}-\d\d-\d\d|\d+/\d+/\d{4}|^\d\d?(?::\d\d)+(?:\.\d+)?(?: ?[AaPp]\.?[Mm]\.?)?$")
_QUOTED = re.compile(r"(?:^|[\[({,:] ?)'")


def kind_of(problem: Problem) -> str:
    """code, choice, maths or text."""
    if problem.tests:
        return "code"
    if problem.choices:
        return "choice"
    return problem.kind or ("maths" if is_maths(problem.answer) else "text")


@functools.lru_cache(maxsize=2**16)
def is_maths(gold: str) -> bool:
    """Whether it is LaTeX, a number with or without a unit, or a formula. In doubt it is text, which accepts less."""
    if _LATEX.search(gold):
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


def is_a_string_of_symbols(text: str) -> bool:
    """Whether an answer is a string of symbols, such as `3 1 4 2` or `0x21`.

    A parser of maths would read them as a sum and a product.
    """
    if _NUMBERS_IN_A_ROW.fullmatch(text):
        return True
    return bool(_CODE.fullmatch(text)) and not (_E_NOTATION.fullmatch(text.lstrip("-")) or _MATHS_WORD.search(text))
