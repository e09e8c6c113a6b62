"""What training cost, in FLOPs where every run counted them, and how much of it an accuracy took."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hintrl.reporting.runs import Arm, Run
from hintrl.workdir.metrics import counts_flops

# An arm has learnt if it gained both this much accuracy, and this share of the largest gain.
LEAST_GAIN = 0.02
LEAST_SHARE = 0.1


class Cost(NamedTuple):
    name: str
    metric: str  # a step's own
    running: str  # the run's, so far
    style: str

    def as_text(self, amount: float) -> str:
        if amount == math.inf:
            return "not reached"
        return format(amount, self.style).replace("e+0", "e").replace("e+", "e") if amount else "0"


FLOPS = Cost("FLOPs", "flops/total", "flops/so_far", ".2e")
TOKENS = Cost("tokens sampled", "tokens/sampled", "tokens/sampled_so_far", ",.0f")


def cost_of(arms: Sequence[Arm]) -> Cost:
    is_counted = all(counts_flops(stage.rows) for arm in arms for run in arm.runs for stage in run.stages)
    return FLOPS if is_counted else TOKENS


def spent_by_row(run: Run, cost: Cost) -> Iterator[float]:
    """What the run had spent at each of its rows, without its earlier stages."""
    spent = 0.0
    for row in run.rows:
        spent = row.get(cost.running, spent + row.get(cost.metric, 0))
        yield spent


def learning_curve(run: Run, cost: Cost) -> np.ndarray:
    """[evaluations, 2]: the cost and the held-out accuracy, through all of the run's stages."""
    points = []
    before = 0.0
    for stage in run.stages:
        pairs = zip(spent_by_row(stage, cost), stage.rows, strict=True)
        points += [(before + spent, row["eval/accuracy"]) for spent, row in pairs if "eval/accuracy" in row]
        before += stage.totals[cost.metric]
    return np.array(points).reshape(-1, 2)


def learning_curves(arm: Arm, cost: Cost) -> tuple[np.ndarray, np.ndarray] | None:
    """An arm's costs, and its accuracies as [seeds, points]. None if it was never evaluated."""
    curves = [curve for run in arm.runs if len(curve := learning_curve(run, cost))]
    return on_common_axis(curves) if curves else None


def on_common_axis(curves: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """x, and y as [seeds, points], as far as every seed has come. A mean that lost seeds along the way would jump."""
    shortest = min(curves, key=lambda curve: curve[-1, 0])
    x = shortest[:, 0]
    return x, np.array([curve[:, 1] if curve is shortest else np.interp(x, *curve.T) for curve in curves])


def costs_to_reach(arms: Sequence[Arm], cost: Cost, target: float = 0.0) -> tuple[float, dict[str, float]]:
    """The target, and each arm's cost until the mean over its seeds first crosses it, which may be infinite.

    Without a target there may be none to pick, and then there are no costs.
    """
    found = {arm.label: learning_curves(arm, cost) for arm in arms}
    means = {label: (curves[0], curves[1].mean(0)) for label, curves in found.items() if curves}
    target = target or _common_target([y for _, y in means.values()])
    return target, {label: first_crossing(x, y, target) for label, (x, y) in means.items() if target}


def _common_target(accuracies: Sequence[np.ndarray]) -> float:
    """The highest whole percentage that every arm that learnt has reached, or 0 if none learnt."""
    gains = [y.max() - y[0] for y in accuracies]
    least = max(LEAST_GAIN, LEAST_SHARE * max(gains, default=0))
    bests = [y.max() for y, gain in zip(accuracies, gains, strict=True) if gain >= least]
    return math.floor(100 * min(bests, default=0) + 1e-6) / 100


def first_crossing(x: np.ndarray, y: np.ndarray, target: float) -> float:
    """Where y first reaches the target, by linear interpolation. Infinite if it never does."""
    reached = np.flatnonzero(y >= target - 1e-8)
    if not len(reached):
        return math.inf
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return float(np.interp(target, y[around], x[around]))
