"""What a run's responses are taken to be like, before any has been sampled."""

import bisect
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from hintrl.errors import HintRLError

PROBLEM_SPREAD, ROLLOUT_SPREAD = 0.45, 0.47


@dataclass(frozen=True)
class Workload:
    """The length model: log length = log median + N(0, 0.45) for the problem + N(0, 0.47) for the rollout."""

    median_length: float
    prompt_length: int = 150
    collapsed: float = 0.0  # the share of problems whose first group does
    rescued: float = 1.0  # the share of those on which a retry succeeds
    solved: float = 0.0  # the share of the others whose rollouts are all correct

    def typical(self, rng: random.Random) -> float:
        """One problem's median."""
        return self.median_length * math.exp(rng.gauss(0, PROBLEM_SPREAD))

    def draw(self, rng: random.Random, typical: float, count: int, cap: int) -> list[int]:
        return [min(max(round(typical * math.exp(rng.gauss(0, ROLLOUT_SPREAD))), 1), cap) for _ in range(count)]


def measured(rows: Sequence[Mapping[str, float]], cap: int) -> Workload:
    """From the metrics of some steps, which were sampled under `cap`."""
    if not (rows := [row for row in rows if "response/length" in row]):
        raise HintRLError("That run has not finished a step yet, so it says nothing of lengths.")
    problems, collapsed, rescued = (
        sum(row[f"groups/{x}"] for row in rows) for x in ("problems", "collapsed", "rescued")
    )
    mixed = sum(row.get("groups/trained", math.inf) for row in rows) - rescued

    def mean_length(median: int) -> float:
        rng, model = random.Random(0), Workload(median)
        return fmean(n for _ in range(200) for n in model.draw(rng, model.typical(rng), 4, cap))

    return Workload(
        median_length=bisect.bisect_left(
            range(4 * cap), fmean(row["response/length"] for row in rows), lo=1, key=mean_length
        ),
        prompt_length=round(fmean(row.get("prompt/length", Workload.prompt_length) for row in rows)),
        collapsed=collapsed / problems,
        rescued=rescued / collapsed if collapsed else 1.0,
        solved=1 - min(max(mixed, 0) / (problems - collapsed), 1) if problems > collapsed else 0.0,
    )
