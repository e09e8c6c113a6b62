"""Whether two maths answers are equal. It can run for ever, so it is called in a worker process.

math-verify decides, with guards where it is too kind: it rounds away small numbers, and reads a
word as a product of letters.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from hintrl.grading.notation import normalise, word_of

ROUNDED_TOLERANCE = 1e-4  # relative; math-verify also wants six equal decimal places
EXACT_TOLERANCE = 1e-40
DIGITS = 60


def matches(golds: Sequence[str], answers: Sequence[str]) -> bool:
    """Several answers are one if they are equal. Otherwise they are a list, which a hedge fails."""
    distinct: list[str] = []
    for answer in answers:
        if not any(equal(earlier, answer) for earlier in distinct):
            distinct.append(answer)
    return any(equal(gold, " , ".join(distinct)) for gold in golds)


def any_equal(gold: str, candidates: Sequence[str]) -> str | None:
    return next((candidate for candidate in candidates if equal(gold, candidate)), None)


def equal(gold: str, answer: str) -> bool:
    gold, answer = normalise(gold), normalise(answer)
    if gold.replace(" ", "") == answer.replace(" ", "") and not re.search(r"\d \d", gold + "|" + answer):
        return True
    if (gold_word := word_of(gold)) and (answer_word := word_of(answer, like=gold_word)):
        return gold_word == answer_word
    ours, theirs = _parse(gold), _parse(answer)
    if ours is None or theirs is None:
        return gold == answer
    # The pool holds the deadline, so the library's own is off.
    if not verify(ours, theirs, timeout_seconds=None):
        return False
    return "%" in gold + answer or not _differ_in_size(ours, theirs)


def canonical(answer: str) -> str:
    """A key that equal answers share, for a majority vote."""
    answer = normalise(answer)
    if word := word_of(answer):
        return word
    value = _parse(answer)
    if isinstance(value, sympy.Eq) and value.lhs.is_Symbol:
        value = value.rhs
    if isinstance(value, sympy.Expr):
        return str(sympy.N(value.doit(), 12))
    return answer.replace(" ", "") if value is None else str(value)


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    """Boxed, since many golds do not parse bare. A failure must not fall back on some number inside the text."""
    config = [LatexExtractionConfig(boxed_match_priority=0)]
    parsed = parse(f"\\boxed{{{text}}}", config, "no_fallback", "first_match", parsing_timeout=None)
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
