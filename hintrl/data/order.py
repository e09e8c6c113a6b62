"""Which problems are held out, and the order of the rest. Both follow from the seed alone."""

import functools
import hashlib
import json
from collections.abc import Sequence

from hintrl.records import Problem
from hintrl.seeding import derive_seed


def hold_out(problems: Sequence[Problem], cap: int, seed: int) -> tuple[list[Problem], list[Problem]]:
    """(train, held out): a tenth of the questions, at least one and at most `cap`. Copies stay together."""
    questions = sorted({problem.question for problem in problems}, key=lambda q: derive_seed(seed, "hold out", q))
    chosen = set(questions[: min(max(len(questions) // 10, 1), cap)])
    held_out = {problem.question: problem for problem in reversed(problems) if problem.question in chosen}
    return [problem for problem in problems if problem.question not in chosen], list(held_out.values())[::-1]


def take(problems: Sequence[Problem], seed: int, start: int, count: int) -> list[Problem]:
    """Problems from an endless run of epochs, each shuffled afresh. `start` is all the state there is."""
    places = (divmod(position, len(problems)) for position in range(start, start + count))
    return [problems[_epoch_order(len(problems), seed, epoch)[index]] for epoch, index in places]


def fingerprint(problems: Sequence[Problem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(json.dumps([problem.question, problem.answer, problem.hints]).encode())
    return f"{len(problems)} problems, {digest.hexdigest()[:16]}"


@functools.lru_cache(maxsize=2)
def _epoch_order(size: int, seed: int, epoch: int) -> list[int]:
    # Sorting by a hash gives the same order in every version of Python.
    return sorted(range(size), key=lambda index: derive_seed(seed, "order", epoch, index))
