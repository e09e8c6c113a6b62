"""What a reader of the scores should know about the data: rows set aside, duplicates, and overlap."""

import re
from collections.abc import Sequence

from hintrl.data.reader import Dataset
from hintrl.records import Problem
from hintrl.support.logs import log

LISTED = 10
_INSTRUCTION = re.compile(r"(?<=[.?!$\n])[^.?!$\n]{0,200}\\boxed\{\}\$?\.?\s*$")


def question_key(question: str) -> str:
    """Equal for copies that differ in spacing, letter case or a closing instruction."""
    if "\\boxed{}" in question:
        question = _INSTRUCTION.sub("", question)
    return "".join(question.casefold().split())


def duplicates(problems: Sequence[Problem]) -> list[str]:
    first: dict[str, Problem] = {}
    found = []
    for problem in problems:
        if (earlier := first.setdefault(question_key(problem.question), problem)) is not problem:
            clash = f", with another answer ({problem.answer[:30]}, {earlier.answer[:30]})"
            found.append(
                f"problem {problem.id} repeats {earlier.id}{clash if problem.answer != earlier.answer else ''}"
            )
    return found


def overlap(train: Sequence[Problem], evaluated: Sequence[Problem]) -> list[str]:
    trained = {question_key(problem.question): problem.id for problem in reversed(train)}
    pairs = ((problem.id, trained.get(question_key(problem.question))) for problem in evaluated)
    return [f"problem {name} is training problem {twin}" for name, twin in pairs if twin]


def warn_listing(heading: str, items: Sequence[str], limit: int | None = LISTED) -> None:
    if items:
        more = [f"and {len(items) - limit} more"] if limit and len(items) > limit else []
        log.warning("%d %s:\n  %s", len(items), heading, "\n  ".join([*items[:limit], *more]))


def report(dataset: Dataset, limit: int | None = LISTED) -> None:
    for note in dataset.notes:
        log.warning("%s: %s.", dataset.source, note)
    whole = " (`hintrl data` lists them all)" if limit and len(dataset.set_aside) > limit else ""
    warn_listing(f"row(s) of {dataset.source} are set aside{whole}", dataset.set_aside, limit)
    warn_listing(f"question(s) of {dataset.source} are duplicates, and are kept", duplicates(dataset.problems), limit)
