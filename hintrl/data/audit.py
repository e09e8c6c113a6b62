"""What a reader of the scores should know about the data: rows set aside, duplicates, and overlap."""

import functools
import re
from collections.abc import Callable, Sequence

from hintrl.data.reader import Dataset
from hintrl.errors import HintRLError
from hintrl.records import Problem
from hintrl.support.logs import log

LISTED = 10
_INSTRUCTION = re.compile(r"(?<=[.?!$\n])[^.?!$\n]{0,200}\\boxed\{\}\$?\.?\s*$")


@functools.lru_cache(maxsize=2**16)
def question_key(question: str) -> str:
    """Equal for copies that differ in spacing, letter case or a closing instruction."""
    if "\\boxed{}" in question:
        question = _INSTRUCTION.sub("", question)
    return "".join(question.casefold().split())


def problem_key(problem: Problem) -> str:
    """Equal for copies of a problem: those with the same turns, up to the user's last."""
    asked_later = [at + 1 for at, message in enumerate(problem.replies) if message.role == "user"]
    later = [message.content for message in problem.replies[: max(asked_later, default=0)] if message.role != "system"]
    return first_question_key(problem) + "".join(map(question_key, later))


def first_question_key(problem: Problem) -> str:
    """Equal for problems with the same question, after the same turns."""
    earlier = [message.content for message in problem.history if message.role != "system"]
    return "".join(map(question_key, [*earlier, problem.question]))


def duplicates(problems: Sequence[Problem]) -> tuple[int, list[str]]:
    """How many problems repeat an earlier question, and a line for each repeated one. Clashes come first."""
    copies: dict[str, list[Problem]] = {}
    for problem in problems:
        copies.setdefault(problem_key(problem), []).append(problem)
    clashes, plain = [], []
    for first, *others in (same for same in copies.values() if len(same) > 1):
        if other := next((problem for problem in others if problem.answer != first.answer), None):
            clashes.append(
                f"problem {other.id} repeats {first.id}, with another answer ({other.answer[:30]}, {first.answer[:30]})"
            )
        else:
            more = f", and so do {len(others) - 1:,} more" if len(others) > 1 else ""
            plain.append(f"problem {others[0].id} repeats {first.id}{more}")
    return len(problems) - len(copies), clashes + plain


def overlap(train: Sequence[Problem], evaluated: Sequence[Problem]) -> list[str]:
    trained = {problem_key(problem): problem.id for problem in reversed(train)}
    pairs = ((problem.id, trained.get(problem_key(problem))) for problem in evaluated)
    return [f"problem {name} is training problem {twin}" for name, twin in pairs if twin]


def warn_listing(heading: str, items: Sequence[str], limit: int | None = LISTED) -> None:
    if items:
        more = [f"and {len(items) - limit} more"] if limit and len(items) > limit else []
        log.warning("%s %s:\n  %s", f"{len(items):,}", heading, "\n  ".join([*items[:limit], *more]))


def without_faults(
    problems: Sequence[Problem], fault_of: Callable[[Problem], str], source: str, limit: int | None = LISTED
) -> tuple[list[Problem], list[str]]:
    """The problems that have no fault, and a line for each of the others. Those lines are logged too."""
    found = [(problem, fault_of(problem)) for problem in problems]
    kept = [problem for problem, fault in found if not fault]
    reasons = [f"problem {problem.id}: {fault}" for problem, fault in found if fault]
    if not kept:
        raise HintRLError(f"Every row of {source} is set aside, as is {reasons[0]}.")
    warn_listing(f"row(s) of {source} are set aside", reasons, limit)
    return kept, reasons


def report(dataset: Dataset, limit: int | None = LISTED, has_environment: bool = False) -> None:
    """Logs what was set aside or is repeated in a data set.

    With an environment, rows that share a question may differ in all that it reads.
    """
    for note in dataset.notes:
        log.warning("%s: %s.", dataset.source, note)
    whole = " (`hintrl data` lists them all)" if limit and len(dataset.set_aside) > limit else ""
    warn_listing(f"row(s) of {dataset.source} are set aside{whole}", dataset.set_aside, limit)
    if has_environment or dataset.generated:
        return
    count, lines = duplicates(dataset.problems)
    shown = limit or LISTED + sum("another answer" in line for line in lines)
    warn_listing(f"question(s) of {dataset.source} have duplicates, {count:,} in all, which are kept", lines, shown)
