"""Whether a hint gives the game away: by stating the answer, or by copying the solution."""

import re
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from hintrl.grading.grader import Grader
from hintrl.grading.kinds import kind_of
from hintrl.grading.multiple_choice import grade_choice
from hintrl.grading.notation import normalise, word_of
from hintrl.grading.pool import CheckerError
from hintrl.grading.text import equal as text_equal
from hintrl.keys import LeakSettings
from hintrl.records import Problem
from hintrl.teaching.numbers import all_values, stated_values, value_of
from hintrl.text.answers import boxes
from hintrl.text.steps import without_calculator_marks

MOST_EXPRESSIONS = 24  # of a hint's formulas, the last so many are compared by algebra
_DECLARED = re.compile(
    r"\b(?:answer|result)\**(?: (?:is|equals|will be|should be|must be)\b:?|:| =)\s*([^\n]{1,120})", re.I
)
_FORMULA = re.compile(r"\$\$?([^$]{1,300})\$|\\\((.{1,300}?)\\\)|\\\[(.{1,300}?)\\\]|= ?([^=$\n]{1,60})", re.DOTALL)
# What a calculation comes to, as in "35 dollars / $7 = 5". A bare "n = 5" may only repeat the question.
_CALCULATED = re.compile(
    r"\d[^=\d\n.]{0,30}(?:[-+*/×÷−]|\\(?:times|div|cdot)| x )[ (\\$]*\d[\d.,]*[^=\d\n.,;]{0,30}= ?(\S+)"
)
_SENTENCE_END = re.compile(r"[.;,](?:\s|$)")
_DRESS = re.compile(r"\\(?:left|right|[,!; ])|(?<=\\)[dt](?=frac)")
_UNIT = re.compile(r"^[a-z] ?= ?|(\^\{?\\circ\}?|\\text\{[^{}]*\})$")


class Finding(NamedTuple):
    reason: str = ""  # empty for a clean hint
    unsure: bool = False  # the checker failed on some of it, so it may leak


@dataclass(frozen=True)
class LeakCheck:
    settings: LeakSettings
    grader: Grader

    def submit(self, problem: Problem, hint: str) -> Future[Finding]:
        return self.grader.threads.submit(self.find, problem, hint)

    def find(self, problem: Problem, hint: str) -> Finding:
        if run := self._copied_run(problem, hint):
            return Finding(f'it copies the solution, from "{run}"')
        try:
            each = (self._shown_answer(one, hint) for one in problem.with_each_answer() if one.answer)
            shown = next(filter(None, each), None)
        except (TimeoutError, CheckerError):
            return Finding("the leak check could not finish on it", unsure=True)
        return Finding(f"it states the answer, as {shown}" if shown else "")

    def _copied_run(self, problem: Problem, hint: str) -> str:
        """Words that the question has too are not the solution's."""
        if not (size := self.settings.copied_words) or not problem.solution:
            return ""

        def runs(text: str) -> list[tuple[str, ...]]:
            words = re.findall(r"\w+", text.casefold())
            return [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]

        own = set(runs(without_calculator_marks(problem.solution))) - set(runs(problem.question))
        return next((" ".join(run[:6]) for run in runs(hint) if run in own), "")

    def _shown_answer(self, problem: Problem, hint: str) -> str | None:
        if self.grader.of(problem).settings.grader == "exact":
            return problem.answer if _holds(hint, problem.answer) else None
        declared = [box.content for box in boxes(hint)]
        declared += [_SENTENCE_END.split(text)[0] for text in _DECLARED.findall(hint)]
        if problem.choices:
            return self._shown_choice(problem, hint, declared)

        if kind_of(problem) == "text":
            stated = next((one for one in declared if text_equal(problem.answer, one)), None)
            is_given = not self.settings.repeats_question and _holds(problem.question, problem.answer)
            return stated or (problem.answer if not is_given and _holds(hint, problem.answer) else None)

        gold = normalise(problem.answer)
        readings = (value_of(text) for text in (problem.answer.strip("$"), _UNIT.sub("", gold)))
        value = next((found for found in readings if found is not None), None)
        given = not self.settings.repeats_question and (
            value in all_values(problem.question) if value is not None else _holds(problem.question, gold)
        )
        if value is not None:
            values = {value, value / 100} if "%" in gold else {value}
            texts = [hint.replace("{,}", ",")]
            if given:
                texts = [normalise(text).partition(" ")[0] for text in [*declared, *_CALCULATED.findall(hint)]]
            if said := next((s for text in texts for v, s in stated_values(text) if v in values), None):
                return said
            if said := next(
                (text for text in declared if text.lower() in ("zero", "one", "two") and value in all_values(text)),
                None,
            ):
                return said
        elif not given and (len(gold) > 1 and _holds(hint, word_of(gold) or gold)):
            return problem.answer

        formulas = [] if given else [side for m in _FORMULA.finditer(hint) for side in m[m.lastindex or 0].split("=")]
        formulas = [text.strip() for text in formulas[-MOST_EXPRESSIONS:] if _worth_comparing(text, value is not None)]
        candidates = list(dict.fromkeys([*declared, *formulas]))
        return self.grader.ask_checker("any_equal", problem.answer, candidates) if candidates else None

    def _shown_choice(self, problem: Problem, hint: str, declared: list[str]) -> str | None:
        """Naming the right option alone is a leak. Going through several is not."""
        for text in declared:
            if grade_choice(problem, f"\\boxed{{{text}}}").correct:
                return text
        named = [
            label
            for label, text in problem.choices
            if re.search(rf"\({label}\)|\b(?i:option|choice) {label}\b", hint) or (len(text) > 3 and _holds(hint, text))
        ]
        return f"option {problem.answer}" if named == [problem.answer] else None


def _holds(text: str, piece: str) -> bool:
    """Whether `piece` stands in `text` as a whole, whatever the spacing."""
    symbols = "".join(_DRESS.sub("", piece).split()).rstrip(".")
    if not symbols or len(symbols) > 2000:
        return False
    pattern = r"\s*".join(map(re.escape, symbols))
    return re.search(rf"(?<!\w){pattern}(?!\w)", _DRESS.sub("", text), re.IGNORECASE) is not None


def _worth_comparing(formula: str, gold_is_number: bool) -> bool:
    """Plain numbers were compared already, and a formula with a variable cannot equal a number."""
    letters = re.sub(r"\\[a-zA-Z]+", "", formula)
    if value_of(formula) is not None and gold_is_number:
        return False
    return bool(re.search(r"\d|\\", formula)) and not re.search(r"[a-zA-Z]" if gold_is_number else r"[a-z]{4}", letters)
