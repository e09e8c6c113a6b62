"""What a run's responses are taken to be like, before any has been sampled."""

import bisect
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from hintrl.errors import HintRLError

PROBLEM_SPREAD = 0.45
ROLLOUT_SPREAD = 0.47


@dataclass(frozen=True)
class Workload:
    """The length model: log length = log median + N(0, 0.45) for the problem + N(0, 0.47) for the rollout."""

    median_length: float
    prompt_length: int = 150
    collapsed: float = 0.0  # the share of problems whose first group does
    rescued: float = 1.0  # the share of those on which a retry succeeds
    solved: float = 0.0  # the share of the others whose rollouts are all correct
    turns: float = 1.0  # of an episode, on average. Its length, which is what the model writes, is shared among them
    result_length: int = 0  # the tokens between two turns

    def typical(self, rng: random.Random) -> float:
        """One problem's median."""
        return self.median_length * math.exp(rng.gauss(0, PROBLEM_SPREAD))

    def draw(self, rng: random.Random, typical: float, count: int, cap: int) -> list[int]:
        """The lengths of one group."""
        lengths = [round(typical * math.exp(rng.gauss(0, ROLLOUT_SPREAD))) for _ in range(count)]
        return [min(max(length, 1), cap) for length in lengths]

    def split(self, rng: random.Random, length: int, cap: int) -> list[int]:
        """The lengths of an episode's turns, as far as they fit under the cap with their results."""
        count = min(math.floor(self.turns + rng.random()), length)
        lengths = []
        room = cap
        for number in range(count):
            if room < 1:
                break
            lengths.append(min((length + number) // count, room))
            room -= lengths[-1] + self.result_length
        return lengths


def measured(rows: Sequence[Mapping[str, float]], cap: int) -> Workload:
    """The workload of some steps, from their metrics. They were sampled under `cap`."""
    rows = [row for row in rows if "response/length" in row]
    if not rows:
        raise HintRLError("That run has not finished a step yet, so it says nothing of lengths.")
    problems = sum(row["groups/problems"] for row in rows)
    collapsed = sum(row["groups/collapsed"] for row in rows)
    rescued = sum(row["groups/rescued"] for row in rows)
    mixed = max(sum(row.get("groups/trained", math.inf) for row in rows) - rescued, 0)
    return Workload(
        median_length=_median_with_mean(fmean(row["response/length"] for row in rows), cap),
        prompt_length=round(fmean(row.get("prompt/length", Workload.prompt_length) for row in rows)),
        collapsed=collapsed / problems,
        rescued=rescued / collapsed if collapsed else 1.0,
        solved=1 - min(mixed / (problems - collapsed), 1) if problems > collapsed else 0.0,
        turns=max(_mean_of("episode/turns", rows), 1),
        result_length=round(_mean_of("episode/result_length", rows)),
    )


def _mean_of(name: str, rows: Sequence[Mapping[str, float]]) -> float:
    """A metric's mean over the steps that measured it, or 0."""
    return fmean([row[name] for row in rows if name in row] or [0])


def _median_with_mean(mean: float, cap: int) -> int:
    """The median at which the length model, cut at `cap`, has that mean."""

    def mean_at(median: int) -> float:
        rng = random.Random(0)
        model = Workload(median)
        groups = [model.draw(rng, model.typical(rng), 4, cap) for _ in range(200)]
        return fmean(length for group in groups for length in group)

    return bisect.bisect_left(range(4 * cap), mean, lo=1, key=mean_at)
