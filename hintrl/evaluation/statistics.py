"""Estimators for one problem, and 95% intervals over problems."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

Z = statistics.NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """1 - C(n - c, k) / C(n, k): unbiased for the chance that k tries hold a correct one (arXiv 2107.03374)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def majority(correct: int, wrong_votes: Sequence[str]) -> float:
    """Whether the commonest answer is the correct one. A tie earns the chance of winning a draw."""
    counts = list(Counter(wrong_votes).values())
    return 1 / (1 + counts.count(correct)) if correct >= max(counts, default=1) else 0.0


def estimate(scores: Sequence[float]) -> Estimate:
    """Wilson's interval on the problems' scores, which lie in [0, 1]. It stays honest at 0 and with few problems.

    Fractional scores vary less than 0s and 1s of the same mean, and count as that many more problems.
    """
    p, variance, n = statistics.fmean(scores), statistics.pvariance(scores), float(len(scores))
    if variance > 1e-12:
        n += (n - 1) * (p * (1 - p) / variance - 1)
    centre = (p + Z**2 / (2 * n)) / (1 + Z**2 / n)
    reach = Z * math.sqrt(max(p * (1 - p), 0) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return Estimate(p, min(max(centre - reach, 0), p), max(min(centre + reach, 1), p))


def average(estimates: Sequence[Estimate]) -> Estimate:
    """The plain mean of independent benchmarks. Their distances to each bound add in squares."""
    mean, count = statistics.fmean(e.mean for e in estimates), len(estimates)
    below, above = (math.hypot(*(e[bound] - e.mean for e in estimates)) / count for bound in (1, 2))
    return Estimate(mean, mean - below, mean + above)


def paired_margin(pairs: Sequence[tuple[bool, bool]]) -> float:
    """Half the 95% interval for a difference of paired shares.

    Half a pair is added to each of the four outcomes (Agresti and Min), so that a few pairs that agree prove nothing.
    """
    count, differing = len(pairs) + 2, sum(a != b for a, b in pairs) + 1
    return Z * math.sqrt(differing - sum(a - b for a, b in pairs) ** 2 / count) / count
