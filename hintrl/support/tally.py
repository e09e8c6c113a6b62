"""Collects one step's metrics: sums, and means that are pooled over tokens, rows, groups or updates."""

import math
from typing import Any, NamedTuple, SupportsFloat


class Mean(NamedTuple):
    """A metric that can be pooled. `float` gives its value, or NaN if nothing was counted."""

    total: Any
    count: Any  # type: ignore[assignment]

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __float__(self) -> float:
        return float(self.total) / float(self.count) if self.count else float("nan")


class Tally:
    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._means: dict[str, Mean] = {}

    def add(self, name: str, amount: float = 1) -> None:
        self._sums[name] = self._sums.get(name, 0) + amount

    def average(self, name: str, value: SupportsFloat, weight: float = 1) -> None:
        self.pool(name, Mean(float(value) * weight, weight))

    def pool(self, name: str, mean: Mean) -> None:
        """A value that is not finite has no place in JSON. It is counted instead."""
        if not math.isfinite(mean.total):
            self.add("metrics/not_finite")
        elif mean.count:
            so_far = self._means.get(name, Mean(0.0, 0.0))
            self._means[name] = Mean(so_far.total + float(mean.total), so_far.count + float(mean.count))

    def absorb(self, other: "Tally") -> None:
        for name, amount in other._sums.items():
            self.add(name, amount)
        for name, mean in other._means.items():
            self.pool(name, mean)

    def values(self) -> dict[str, float]:
        return {**self._sums, **{name: float(mean) for name, mean in self._means.items()}}
