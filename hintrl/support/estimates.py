"""Estimators for one problem, and the one 95% interval that every score and difference gets."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

ONE_SEED = " (1 seed)"  # follows an interval that says nothing of other seeds


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    def as_text(self) -> str:
        return f"{self.mean:.3f} [{self.low:.3f}, {self.high:.3f}]"


class Accuracies(NamedTuple):
    """An arm's scores, where those of single problems are not known."""

    by_seed: Sequence[float]
    problems: float  # that each is the mean over


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """1 - C(n - c, k) / C(n, k): unbiased for the chance that k tries hold a correct one (arXiv 2107.03374)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def majority(correct: int, wrong_votes: Sequence[str]) -> float:
    """Whether the commonest answer is the correct one. A tie earns the chance of winning a draw."""
    counts = list(Counter(wrong_votes).values())
    return 1 / (1 + counts.count(correct)) if correct >= max(counts, default=1) else 0.0


def estimate(scores: ArrayLike, baseline: ArrayLike | None = None) -> Estimate:
    """The mean of scores in [0, 1], or its difference from a baseline's on the same problems.

    Each is [problems] or [seeds, problems]. The interval's reach has two parts, which add in squares.
    """
    return estimate_average([scores], None if baseline is None else [baseline])


def estimate_average(tasks: Sequence[ArrayLike], baseline: Sequence[ArrayLike] | None = None) -> Estimate:
    """`estimate` for the plain mean of several tasks. Their problems are independent, and their seeds are the same."""
    arms = [[np.atleast_2d(np.asarray(x, float)) for x in arm] for arm in (tasks, baseline) if arm is not None]
    by_problem = [table.mean(0) for table in arms[0]]
    lowest = 0
    if baseline is not None:
        by_problem = [own - other.mean(0) for own, other in zip(by_problem, arms[1], strict=True)]
        lowest = -1
    mean = statistics.fmean(values.mean() for values in by_problem)
    centres, reaches = zip(*(_over_problems(values, lowest) for values in by_problem), strict=True)
    centre = statistics.fmean(centres)
    reach = math.hypot(math.hypot(*reaches) / len(tasks), _over_seeds(arms))
    return Estimate(mean, min(max(centre - reach, lowest), mean), max(min(centre + reach, 1), mean))


def estimate_reward(rewards: ArrayLike) -> Estimate:
    """`estimate` for rewards on any scale. That is taken to be [0, 1], or else their own range if they pass it."""
    values = np.asarray(rewards, float)
    low, high = (0, 1) if 0 <= values.min() <= values.max() <= 1 else (values.min(), values.max())
    scaled = estimate((values - low) / ((high - low) or 1))
    return Estimate(*(float(low + (high - low) * bound) for bound in scaled))


def unpaired_difference(arm: Accuracies, baseline: Accuracies) -> Estimate:
    """The difference of two mean accuracies. Its reach adds Agresti and Caffo's, for the problems, to Welch's."""
    from scipy import stats  # slow to import

    centres = []
    variance = 0.0
    for by_seed, problems in (arm, baseline):
        centre = (statistics.fmean(by_seed) * problems + 1) / (problems + 2)
        variance += centre * (1 - centre) / (problems + 2)
        centres.append(centre)
    between = _over_seeds([[np.array(one.by_seed)[:, None]] for one in (arm, baseline)])
    reach = math.hypot(stats.norm.ppf(0.975) * math.sqrt(variance), between)
    mean = statistics.fmean(arm.by_seed) - statistics.fmean(baseline.by_seed)
    middle = centres[0] - centres[1]
    return Estimate(mean, min(max(middle - reach, -1), mean), max(min(middle + reach, 1), mean))


def over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """The mean of several seeds' estimates on the same problems. Their mean reach and Welch's add in squares."""
    mean, low, high = np.mean(estimates, axis=0).tolist()
    between = _over_seeds([[np.array(estimates)[:, :1]]])
    return Estimate(mean, mean - math.hypot(mean - low, between), mean + math.hypot(high - mean, between))


def average(estimates: Sequence[Estimate]) -> Estimate:
    """The plain mean of independent benchmarks. Their distances to each bound add in squares."""
    mean, count = statistics.fmean(e.mean for e in estimates), len(estimates)
    below, above = (math.hypot(*(e[bound] - e.mean for e in estimates)) / count for bound in (1, 2))
    return Estimate(mean, mean - below, mean + above)


def _over_problems(values: np.ndarray, lowest: int) -> tuple[float, float]:
    """A centre and a reach. Made-up problems at both ends of the scale keep a few that agree from proving anything.

    On 0s and 1s this is Agresti and Coull's interval, and on their differences Bonett and Price's.
    """
    from scipy import stats  # slow to import

    z = stats.norm.ppf(0.975)
    padded, weights = np.append(values, [lowest, 1]), np.append(np.ones(len(values)), [1 if lowest else z**2 / 2] * 2)
    centre = np.average(padded, weights=weights)
    return float(centre), float(z * np.sqrt(np.average((padded - centre) ** 2, weights=weights) / weights.sum()))


def _over_seeds(arms: Sequence[Sequence[np.ndarray]]) -> float:
    """Welch's reach for the seeds' means, less the luck on single problems, which the other part holds already.

    An arm is a table of [seeds, problems] for each of its tasks.
    """
    from scipy import stats

    variances, luck, freedom = [], 0.0, []
    for tables in (arm for arm in arms if len(arm[0]) > 1):
        seeds = len(tables[0])
        for table in tables:
            residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
            luck += (residuals**2).sum() / ((seeds - 1) * max(table.shape[1] - 1, 1)) / table.size / len(tables) ** 2
        variances.append(np.mean([table.mean(1) for table in tables], axis=0).var(ddof=1) / seeds)
        freedom.append(seeds - 1)
    if (total := sum(variances)) <= max(luck, 1e-12):
        return 0.0
    degrees = total**2 / sum(variance**2 / n for variance, n in zip(variances, freedom, strict=True))
    return float(stats.t.ppf(0.975, degrees) * math.sqrt(total - luck))
