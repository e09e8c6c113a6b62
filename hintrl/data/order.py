"""Which problems are held out, and the order of the rest."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

from hintrl.data.audit import problem_key
from hintrl.records import CodeTests, Problem
from hintrl.support.seeding import derive_seed

CHATS = "chats"  # in a fingerprint


def hold_out(
    problems: Sequence[Problem],
    cap: int,
    seed: int,
    key_of: Callable[[Problem], str] = problem_key,
    was_held_out: Callable[[Problem], bool] = lambda problem: False,
    was_trained_on: Callable[[Problem], bool] = lambda problem: False,
) -> tuple[list[Problem], list[Problem]]:
    """(train, held out): a tenth of the questions, at least one and at most `cap`. Copies stay together.

    Those that were held out before stay so, and none that was trained on joins them.
    """
    keyed = [(key_of(problem), problem) for problem in problems]
    firsts = dict(reversed(keyed))
    chosen = {key for key, problem in firsts.items() if was_held_out(problem)}
    missing = max(min(max(len(firsts) // 10, 1), cap) - len(chosen), 0)
    others = sorted(firsts.keys() - chosen, key=lambda key: derive_seed(seed, "hold out", key))
    chosen.update(itertools.islice((key for key in others if not was_trained_on(firsts[key])), missing))
    held_out = [problem for key, problem in firsts.items() if key in chosen][::-1]
    return [problem for key, problem in keyed if key not in chosen], held_out


def row_key(problem: Problem) -> str:
    """Tells problems apart where an environment reads their other columns."""
    return json.dumps(dict(problem.columns), default=str)


class Epochs:
    """An endless run of epochs over so many problems, each shuffled afresh. A position is all the state there is."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._order = functools.lru_cache(maxsize=2)(self._shuffled)  # a step may span two

    def index_at(self, seed: int, position: int) -> int:
        epoch, place = divmod(position, self._size)
        return self._order(seed, epoch)[place]

    def _shuffled(self, seed: int, epoch: int) -> list[int]:
        # Sorting by a hash gives the same order in every version of Python.
        return sorted(range(self._size), key=lambda index: derive_seed(seed, "order", epoch, index))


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
