"""The study's problems. Each is a chain of small sums, to be worked forwards or backwards.

    Take 47, add 8, subtract 5. What do you get?                          First 47+8=55, 55-5=50.
    Take a number, add 8, subtract 5, and get 50. What was the number?    First 50+5=55, 55-8=47.

The hint names the direction, and holds nothing of the problem.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

FORWARDS = "Work forwards, one step at a time."
BACKWARDS = "Work backwards, undoing each step."
OPENING = "First"  # of a worked solution
CHANGES = [change for change in range(-9, 10) if change]
NUMBERS = range(10, 100)  # that a chain may pass through
Row = dict[str, Any]


@dataclass(frozen=True)
class Puzzle:
    start: int
    changes: tuple[int, ...]
    is_backwards: bool

    @property
    def states(self) -> list[int]:
        return list(itertools.accumulate(self.changes, initial=self.start))

    @property
    def question(self) -> str:
        orders = ", ".join(f"add {change}" if change > 0 else f"subtract {-change}" for change in self.changes)
        if self.is_backwards:
            return f"Take a number, {orders}, and get {self.states[-1]}. What was the number?"
        return f"Take {self.start}, {orders}. What do you get?"

    @property
    def answer(self) -> int:
        return self.start if self.is_backwards else self.states[-1]

    @property
    def hint(self) -> str:
        return BACKWARDS if self.is_backwards else FORWARDS

    @property
    def wrong_hint(self) -> str:
        return FORWARDS if self.is_backwards else BACKWARDS

    @property
    def steps(self) -> list[str]:
        states = self.states[::-1] if self.is_backwards else self.states
        return [f"{before}{after - before:+}={after}" for before, after in itertools.pairwise(states)]

    @property
    def worked(self) -> str:
        return f"{OPENING} {', '.join(self.steps)}."

    @property
    def at_once(self) -> str:
        return f"It is {self.answer}."

    def row(self) -> Row:
        return {"question": self.question, "answer": str(self.answer), "solution": self.worked, "hint": self.hint}


class Drawer:
    """Draws puzzles, and never the same chain twice in either direction. So no two sets share a problem."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self._seen: set[tuple[int, tuple[int, ...]]] = set()

    def puzzles(self, length: int) -> Iterator[Puzzle]:
        """They go forwards and backwards by turns."""
        for is_backwards in itertools.cycle([False, True]):
            yield self.puzzle(length, is_backwards)

    def puzzle(self, length: int, is_backwards: bool) -> Puzzle:
        while True:
            puzzle = Puzzle(self.rng.choice(NUMBERS), tuple(self.rng.choices(CHANGES, k=length)), is_backwards)
            chain = (puzzle.start, puzzle.changes)
            if chain not in self._seen and all(state in NUMBERS for state in puzzle.states):
                self._seen.add(chain)
                return puzzle
