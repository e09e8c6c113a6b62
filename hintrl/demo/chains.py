"""The problems of `demo_chain` and the habits: three digits, and a chain of substitutions to apply to them.

Each of eight operators stands for a fixed permutation of the digits. The question `371+*` applies `+` and then `*`.
Its worked solution is `+051*275`, and the answer is the last state, `275`. A guess finds it once in 1,000 tries.
"""

import functools
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hintrl.demo.cipher import DIGITS
from hintrl.support.seeding import derive_rng

OPERATORS = "+-*/%^&~"
WRONG_RULES = dict(zip(OPERATORS, "abcdefgh", strict=True))  # what a habit puts in the place of each
ALL_WRONG_RULES = {**WRONG_RULES, **dict(zip("<>@#", "ijkl", strict=True))}  # the long habit has four more
STATE_DIGITS = 3
STEP_LENGTH = 1 + STATE_DIGITS  # in characters, each of which is a token
Table = Mapping[str, str]


@functools.cache
def table_of(rule: str) -> Table:
    return dict(zip(DIGITS, derive_rng("chains", rule).sample(DIGITS, len(DIGITS)), strict=True))


class Chain(NamedTuple):
    question: str
    solution: str

    @property
    def answer(self) -> str:
        return self.solution[-STATE_DIGITS:]

    @property
    def operators(self) -> str:
        return self.question[STATE_DIGITS:]

    @property
    def steps(self) -> list[str]:
        return [self.solution[start : start + STEP_LENGTH] for start in range(0, len(self.solution), STEP_LENGTH)]

    def opening(self, steps: int) -> str:
        return self.solution[: steps * STEP_LENGTH]


def random_chain(rng: random.Random, length: int) -> Chain:
    state = "".join(rng.choices(DIGITS, k=STATE_DIGITS))
    operators = "".join(rng.sample(OPERATORS, length))
    return Chain(state + operators, work_out(state, operators))


def work_out(state: str, rules: Sequence[str]) -> str:
    """The steps that apply these rules in turn. Each names its rule, and gives the new state."""
    steps = ""
    for rule in rules:
        state = "".join(table_of(rule)[digit] for digit in state)
        steps += rule + state
    return steps


def reward(completions: Sequence[str], answer: Sequence[str]) -> list[bool]:
    """Whether each completion ends in the right state, whether or not any steps lead to it."""
    return [text.endswith(right) for text, right in zip(completions, answer, strict=True)]
