"""Whether two maths answers are equal. It can run for ever, so it is called in a worker process.

math-verify decides, with guards where it is too kind: it rounds away small numbers, reads a word as a product
of letters, drops a last variable as a unit, and takes any equation for its right side.
"""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from hintrl.grading.kinds import is_a_string_of_symbols
from hintrl.grading.notation import normalise, top_level_parts, word_of
from hintrl.grading.questions import asks_for_expression, order_counts, order_of_names
from hintrl.grading.units import clash, split_unit

ROUNDED_TOLERANCE = 1e-4  # relative; math-verify also wants six equal decimal places
EXACT_TOLERANCE = 1e-40
DIGITS = 60
_BOXED = LatexExtractionConfig(boxed_match_priority=0)
_CONFIG = dataclasses.replace(
    _BOXED, normalization_config=dataclasses.replace(_BOXED.normalization_config, units=False)
)
_LETTER = (
    r"(?:\\?[a-zA-Z]|\\(?:alpha|beta|gamma|theta|lambda|mu|omega|phi|varphi|rho|sigma|tau))(?:_(?:\w|\\\w+|\{.*\}))?'?"
)
# What an answer may call its value: x, a_n, f(2), AB, an angle, (x, y), or words.
_NAME = re.compile(
    rf"(?:(?:m ?)?\\angle ?|\\Delta ?|\\overline\{{|\|)?(?:{_LETTER}(?:\(.*\))?|[A-Z]{{2,4}})[}}|]?"
    rf"|\({_LETTER}(?:, ?{_LETTER})+\)|\\text\{{[^{{}}]*\}}|[A-Za-z]{{4,}}(?: [a-z]+)*"
)
_NUMBER = r"-?\d+(?:\.\d+)?"
_NUMBER_LIST = re.compile(rf"\[?{_NUMBER}(?: ?, ?{_NUMBER})*\]?")
# A sum, a difference or a product, anywhere in an answer. A power of ten only scales a number.
_ARITHMETIC = re.compile(
    r"""(?:\d[."'|]?|[)}\]!])(?:\s|\\[ ,;:!])*"""
    r"(?:[-+÷]|\\div|(?:[*·]|\\times|\\cdot)(?!\s*10\^))"
    r"(?:\\(?:left|[dt]?frac|sqrt)|\W)*\d"
    r"|\)\s*[(\d]"
)
_DIVISION = re.compile(r"/\W*\d|\\[dt]?frac")
_POWER_OR_ROOT = re.compile(r"\d[)}\s]*[\^!]|\\(?:[dt]?binom|sqrt|log)")
_IRRATIONAL = re.compile(r"\\(?:sqrt|pi|ln|log|sin|cos|tan|exp)|\be\b")
_WITH_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2}(?:,\d{3})+(?!\d)")
_SET_BUILDER = re.compile(r"\\\{ ?[a-z] ?(?:\\in ?(?:\\mathbb ?\{R\}|R) ?)?(?:\\middle\||\||\\mid\b|:)(.*)\\\}")


def matches(golds: Sequence[str], answers: Sequence[str], question: str = "") -> bool:
    """Several answers are one if they are equal. Otherwise they are a list, which a hedge fails."""
    distinct: list[str] = []
    for answer in answers:
        same = next((place for place, earlier in enumerate(distinct) if equal(earlier, answer)), None)
        if same is None:
            distinct.append(answer)
        else:
            distinct[same] = answer  # a later spelling is the more finished
    return any(_answers_question(gold, " , ".join(distinct), question) for gold in golds)


def _answers_question(gold: str, answer: str, question: str) -> bool:
    """Whether the two are equal, with the order and the names that the question gives."""
    golds = _items(gold)
    answers = _items(answer)
    if len(golds) == 1 and any(_is_unfinished(golds[0], item, question) for item in answers):
        return False
    if len(golds) == len(answers) == 1:
        name, value = _named(answers[0])
        is_asked_for = name and "=" not in gold and asks_for_expression(question, name)
        return equal(gold, value if is_asked_for else answer)
    gold_names = {_named(item)[0] for item in golds} - {""}
    names = [_named(item)[0] for item in answers]
    are_alternatives = re.search(r"\bor\b|\\pm", gold) or len(gold_names) == 1
    if len(golds) == 1 or are_alternatives or (gold_names and all(names)) or not order_counts(question, gold):
        return equal(gold, answer)
    if all(names) and len(set(names)) == len(names):
        answers = [_named(answers[place])[1] for place in order_of_names(question, names)]
    elif len(answers) == 1 and re.fullmatch(r"(?:\\left)?[(\[].*[)\]]", answers[0]):
        answers = _items(re.sub(r"^(?:\\left)?.|(?:\\right)?.$", "", answers[0]))
    return len(golds) == len(answers) and all(map(equal, golds, answers))


def _is_unfinished(gold: str, answer: str, question: str) -> bool:
    """Whether an answer leaves to the checker the calculation of a plain number, as `59 + 8` does for `67`.

    Else a model could earn its reward by copying the question.
    """
    if not re.fullmatch(_NUMBER, gold):
        return False
    value = split_unit(_named(answer.replace("\\approx", "="))[1])[0]
    if "." in gold:  # an exact form may stand for a rounded gold
        return bool(_ARITHMETIC.search(value)) and not _IRRATIONAL.search(value)
    is_divided = _DIVISION.search(value) and "10^" not in value  # a mantissa has been made a fraction
    is_copied = _POWER_OR_ROOT.search(value) and asks_for_expression(question, value.lstrip("+ "))
    return bool(_ARITHMETIC.search(value) or is_divided or is_copied)


def _items(text: str) -> list[str]:
    """The items of a list that has no brackets around it. A comma between thousands separates none."""
    text = re.sub(r",? ?(?:\\text ?\{ ?and ?\}|\band\b)", ",", normalise(text))
    if _WITH_THOUSANDS.search(text) and not _NUMBER_LIST.fullmatch(text.replace(", ", "|")):
        text = _WITH_THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    return [re.sub(r"^(?:\\[ ,;]|\s)+", "", item).strip() for item in top_level_parts(text, ",")]


def _named(item: str) -> tuple[str, str]:
    """The name and the value of `a = 3`. The name is empty if the item has none."""
    sides = top_level_parts(item, "=")
    return (sides[0].strip(), sides[-1].strip()) if len(sides) > 1 else ("", item)


def any_equal(gold: str, candidates: Sequence[str]) -> str | None:
    return next((candidate for candidate in candidates if equal(gold, candidate)), None)


def equal(gold: str, answer: str) -> bool:
    gold = normalise(gold)
    answer = normalise(answer)
    if gold.replace(" ", "") == answer.replace(" ", "") and not re.search(r"\d \d", gold + "|" + answer):
        return True
    if is_a_string_of_symbols(gold) or is_a_string_of_symbols(answer):
        return gold == answer
    values = _values_of_one_name(gold, answer)
    if values:
        return equal(*values)
    if (gold_word := word_of(gold)) and (answer_word := word_of(answer, like=gold_word)):
        return gold_word == answer_word
    if len(golds := top_level_parts(gold, ";")) > 1:  # the answers to several questions, so their order counts
        answers = top_level_parts(answer, ";" if len(top_level_parts(answer, ";")) > 1 else ",")
        return len(golds) == len(answers) and all(map(equal, golds, answers))
    gold, gold_unit = split_unit(gold, is_gold=True)
    answer, answer_unit = split_unit(answer, beside_number=not re.search(r"[a-zA-Z]", re.sub(r"\\[a-z]+", "", gold)))
    if clash(gold_unit, answer_unit) or ("=" not in gold and _is_equation(answer)):
        return False
    if gold.endswith("\\%") and answer.endswith("\\%"):
        gold, answer = gold.replace("\\%", ""), answer.replace("\\%", "")
    return any(_same_value(ours, theirs) for ours in _readings(gold) for theirs in _readings(answer))


def _values_of_one_name(gold: str, answer: str) -> tuple[str, str] | None:
    """The right sides of `I = a` and `I = b`. As equations, two that have no solution would be equal."""
    ours = top_level_parts(gold, "=")
    theirs = top_level_parts(answer, "=")
    if len(ours) == len(theirs) == 2 and ours[0].strip() == theirs[0].strip() and _NAME.fullmatch(ours[0].strip()):
        return ours[1], theirs[1]
    return None


def _readings(text: str) -> list[str]:
    """12.5% stands for 12.5 where the question asks for a percentage, and else for 0.125."""
    if "\\%" not in text:
        return [normalise(text)]
    return [
        normalise(text.replace("\\%", "")),
        re.sub(r"([\d.]+|\d*\\frac\{\d+\}\{\d+\})\\%", r"\\frac{\1}{100}", text),
    ]


def _is_equation(answer: str) -> bool:
    """Whether an answer is an equation, such as x^2 + y^2 = 1. `x = 1` and `2 + 3 = 5` only state a value."""
    listed = re.sub(r"\\text ?\{ ?(?:or|and) ?\}|\b(?:or|and)\b", ",", re.sub(r"\\left|\\right|\\[,; ]", "", answer))
    sides = (top_level_parts(re.sub(r"[<>!]=", "<", part), "=") for part in top_level_parts(listed, ",;"))
    lefts = [side[0].strip() for side in sides if len(side) > 1]
    return any(re.search(r"[a-zA-Z]", re.sub(r"\\[a-z]+", "", left)) and not _NAME.fullmatch(left) for left in lefts)


def _same_value(gold: str, answer: str) -> bool:
    ours, theirs = _parse(gold), _parse(answer)
    if ours is None or theirs is None:
        return gold == answer
    if _repeats_differ(gold, answer):
        return False
    # The pool holds the deadline, so the library's own is off.
    as_set = bool(_SET_BUILDER.fullmatch(gold))
    return verify(ours, theirs, timeout_seconds=None, allow_set_relation_comp=as_set) and not _differ_in_size(
        ours, theirs
    )


def _repeats_differ(gold: str, answer: str) -> bool:
    """A list of numbers is read as a set, which would take `2, 2, 3` for `2, 3`."""
    if not (_NUMBER_LIST.fullmatch(gold) and _NUMBER_LIST.fullmatch(answer)):
        return False
    counts = [Counter(map(float, re.findall(_NUMBER, text))) for text in (gold, answer)]
    return counts[0].keys() == counts[1].keys() and counts[0] != counts[1]


def canonical(answer: str) -> str:
    """A key that equal answers share, for a majority vote."""
    answer = normalise(answer)
    if word := word_of(answer):
        return word
    value = _parse(split_unit(answer)[0])
    if isinstance(value, sympy.Eq) and value.lhs.is_Symbol:
        value = value.rhs
    if isinstance(value, sympy.Expr):
        return str(sympy.N(value.doit(), 12))
    return answer.replace(" ", "") if value is None else str(value)


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    """Boxed, since many golds do not parse bare. A failure must not fall back on some number inside the text."""
    if builder := _SET_BUILDER.fullmatch(re.sub(r"\\left|\\right", "", text)):
        conditions = [_parse(part.strip()) for part in re.split(r"\\text ?\{ ?or ?\}|\bor\b", builder[1])]
        solvable = all(isinstance(x, sympy.Rel | sympy.And) and len(x.free_symbols) == 1 for x in conditions)
        return sympy.Union(*(condition.as_set() for condition in conditions)) if solvable else None
    parsed = parse(f"\\boxed{{{text}}}", [_CONFIG], "no_fallback", "first_match", parsing_timeout=None)
    return parsed[0] if parsed else None


def _differ_in_size(gold: Any, answer: Any) -> bool:
    """Compares the numbers of two answers by their ratio, which rounding to decimal places cannot."""
    golds, answers = _magnitudes(gold), _magnitudes(answer)
    if not golds or not answers or len(golds) != len(answers):
        return False
    rounded = gold.has(sympy.Float) or answer.has(sympy.Float)
    tolerance = ROUNDED_TOLERANCE if rounded else EXACT_TOLERANCE
    return any(abs(a - b) > tolerance * max(abs(a), abs(b)) for a, b in zip(golds, answers, strict=True))


def _magnitudes(value: Any) -> list[Any] | None:
    """The finite values in an answer, sorted, with each symbol set to a number. None where that has no meaning."""
    if isinstance(value, sympy.Eq):
        return _magnitudes(value.rhs) if value.lhs.is_Symbol and not value.rhs.free_symbols else None
    if isinstance(value, sympy.MatrixBase | sympy.Tuple | sympy.FiniteSet | sympy.Interval | sympy.Union):
        items = (value.start, value.end) if isinstance(value, sympy.Interval) else getattr(value, "args", ())
        parts = [_magnitudes(item) for item in (value if isinstance(value, sympy.MatrixBase) else items)]
        return None if None in parts else sorted((x for part in parts for x in part or ()), key=_order)
    if not isinstance(value, sympy.Expr):
        return None
    points = {s: sympy.Rational(sum(map(ord, str(s).lower())) % 89 + 11, 97) for s in value.free_symbols}
    number = sympy.N(value.xreplace(points).doit(), DIGITS)
    if not number.is_number or not all(part.is_comparable for part in number.as_real_imag()):
        return None
    # What is left of a cancellation has no significant digit.
    return [number if any(f._prec > 1 for f in number.atoms(sympy.Float)) else sympy.S.Zero] if number.is_finite else []


def _order(number: Any) -> tuple[float, float]:
    return float(sympy.re(number)), float(sympy.im(number))


def prepare() -> None:
    """Builds the parser."""
    equal("1", "x")
