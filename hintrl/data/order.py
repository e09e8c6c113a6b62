"""Which problems are held out, and the order of the rest. Both follow from the seed alone."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from hintrl.data.audit import problem_key
from hintrl.records import CodeTests, Problem
from hintrl.support.seeding import derive_seed

CHATS = "chats"  # in a fingerprint


def hold_out(
    problems: Sequence[Problem], cap: int, seed: int, key_of: Callable[[Problem], str] = problem_key
) -> tuple[list[Problem], list[Problem]]:
    """(train, held out): a tenth of the questions, at least one and at most `cap`. Copies stay together."""
    keyed = [(key_of(problem), problem) for problem in problems]
    questions = sorted({key for key, _ in keyed}, key=lambda key: derive_seed(seed, "hold out", key))
    chosen = set(questions[: min(max(len(questions) // 10, 1), cap)])
    held_out = {key: problem for key, problem in reversed(keyed) if key in chosen}
    return [problem for key, problem in keyed if key not in chosen], list(held_out.values())[::-1]


def row_key(problem: Problem) -> str:
    """Tells problems apart where an environment reads their other columns."""
    return json.dumps(dict(problem.columns), default=str)


def take(problems: Sequence[Problem], seed: int, start: int, count: int) -> list[Problem]:
    """Problems from an endless run of epochs, each shuffled afresh. `start` is all the state there is."""
    places = (divmod(position, len(problems)) for position in range(start, start + count))
    return [problems[_epoch_order(len(problems), seed, epoch)[index]] for epoch, index in places]


def fingerprint(problems: Sequence[Problem]) -> str:
    @functools.lru_cache(maxsize=2**16)  # a data set may repeat each problem many times
    def encoded(question: str, answer: str, help_: tuple[Any, ...], tests: CodeTests | None) -> bytes:
        return json.dumps([question, answer, help_, tests and [tests.source, tests.cases]]).encode()

    digest = hashlib.sha256()
    for p in problems:
        encode = encoded.__wrapped__ if p.tests else encoded  # tests can be too large to keep
        digest.update(encode(p.question, p.answer, (p.solution, p.hints, p.levels, p.tiers), p.tests))
        if p.history or p.replies:
            digest.update(json.dumps([message.as_dict() for message in (*p.history, *p.replies)]).encode())
    kind = CHATS if any(p.history or p.replies for p in problems) else "problems"
    return f"{len(problems)} {kind}, {digest.hexdigest()[:16]}"


@functools.lru_cache(maxsize=2)
def _epoch_order(size: int, seed: int, epoch: int) -> list[int]:
    # Sorting by a hash gives the same order in every version of Python.
    return sorted(range(size), key=lambda index: derive_seed(seed, "order", epoch, index))
