"""The grader's test of itself on the user's data: each gold must accept itself, and reject changed forms of itself."""

import re
import time
from collections.abc import Iterator, Sequence

from hintrl.grading.grader import Grader
from hintrl.grading.kinds import kind_of
from hintrl.grading.questions import order_counts
from hintrl.records import Outcome, Problem, Response
from hintrl.text.answers import response_answers

ADVICE = "--answer_kind (data.answer_kind) sets how they are compared"
_ITEM = re.compile(r"-?\w+(?:[./]\d+)?")
_PLAIN_LIST = re.compile(r"\[?-?\d+(?:\.\d+)?(?:, ?-?\d+(?:\.\d+)?){2,}\]?")
_THOUSANDS = re.compile(r"-?\d{1,3}(?:,\d{3})+")


def faults_of(grader: Grader, problems: Sequence[Problem], seconds: float = float("inf")) -> list[str]:
    """A line for each problem that fails. None is begun after `seconds`. Code is not run."""
    deadline = time.monotonic() + seconds

    def fault_in_time(problem: Problem) -> str:
        return _fault_of(grader, problem) if time.monotonic() < deadline else ""

    distinct = {(p.answer, p.kind, p.choices): p for p in reversed(problems) if p.answer and not (p.tests or p.scorer)}
    return list(filter(None, grader.threads.map(fault_in_time, reversed(distinct.values()))))


def why_unanswerable(grader: Grader, problem: Problem) -> str:
    """Why no response could be correct, which is so if the gold rejects itself. "" if one could."""
    grader = grader.of(problem)
    if not problem.answer or problem.tests or problem.scorer or not grader.is_built_in:
        return ""
    if problem.answer.isalnum() and not problem.choices:  # most golds, and nothing in one can be misread
        return ""
    for one in problem.with_each_answer():
        text = _as_response(grader, one, one.answer)
        is_found_whole = kind_of(one) == "maths" and response_answers(text, one.asked) == [one.answer]
        if is_found_whole or grader.grade(one, Response(text)).outcome not in (Outcome.WRONG, Outcome.NO_ANSWER):
            return ""
    return f"its answer {problem.answer[:60]!r} does not accept itself"


def reordered(gold: str) -> str:
    """The answer with its first item swapped for the last that differs.

    The characters of a single item count as its items.
    """
    items = _items(gold)
    last = next((item for item in reversed(items) if item[0].casefold() != items[0][0].casefold()), None)
    if not last:
        return gold
    first = items[0]
    return gold[: first.start()] + last[0] + gold[first.end() : last.start()] + first[0] + gold[last.end() :]


def shortened(gold: str) -> str:
    """Without its last item."""
    items = _items(gold)
    return gold[: items[-2].end()] + gold[items[-1].end() :] if len(items) > 1 else gold


def altered(gold: str, characters: str = "[0-9a-zA-Z]") -> str:
    """The answer with the first of those characters changed into its neighbour."""

    def neighbour(match: re.Match[str]) -> str:
        return chr(ord(match[0]) + (-1 if match[0] in "9zZ" else 1))

    return re.sub(characters, neighbour, gold, count=1)


def _items(gold: str) -> list[re.Match[str]]:
    items = list(_ITEM.finditer(gold))
    return items if len(items) > 1 else list(re.finditer(r"\w", gold))


def _as_response(grader: Grader, problem: Problem, answer: str) -> str:
    if grader.settings.grader == "exact":
        return answer
    return f"<answer>{answer}</answer>" if "<answer>" in problem.asked else f"\\boxed{{{answer}}}"


def _fault_of(grader: Grader, problem: Problem) -> str:
    def graded(answer: str) -> tuple[bool, str]:
        verdict = grader.grade(problem, Response(_as_response(grader, problem, answer)))
        return verdict.correct, verdict.outcome

    where = f"problem {problem.id}: the {kind_of(problem)} answer {problem.answer[:60]!r}"
    is_correct, outcome = graded(problem.answer)
    if not is_correct:
        return f"{where} does not accept itself ({outcome})"
    right = (problem.answer, *problem.aliases)
    accepted = [form for form in _changed_forms(problem) if form not in right and graded(form)[0]]
    return f"{where} also accepts {accepted[0][:60]!r}" if accepted else ""


def _changed_forms(problem: Problem) -> Iterator[str]:
    gold = problem.answer
    if problem.choices:
        yield from (label for label, _ in problem.choices)
    elif kind_of(problem) == "text":
        yield from (reordered(gold), shortened(gold), altered(gold))
    else:
        yield altered(gold, r"(?<![_\d])(?<!_\{)\d")  # an index may only name the value, as in x_1 = 3
        if _PLAIN_LIST.fullmatch(gold) and not _THOUSANDS.fullmatch(gold):
            yield shortened(gold)
            if order_counts(problem.question, gold):
                yield reordered(gold)
