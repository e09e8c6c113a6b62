"""The length model: how long responses are taken to be, where none has been sampled."""

import math
import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Lengths:
    """log length = log median + N(0, problem_spread) for the problem + N(0, rollout_spread) for the rollout."""

    median: float
    prompt: int = 150
    problem_spread: float = 0.45
    rollout_spread: float = 0.47

    def typical(self, rng: random.Random) -> float:
        """One problem's median."""
        return self.median * math.exp(rng.gauss(0, self.problem_spread))

    def draw(self, rng: random.Random, typical: float, count: int, cap: int) -> list[int]:
        return [min(max(round(typical * math.exp(rng.gauss(0, self.rollout_spread))), 1), cap) for _ in range(count)]
