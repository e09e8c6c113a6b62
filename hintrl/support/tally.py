"""Collects one step's metrics: sums and weighted means."""

import math
from typing import SupportsFloat


class Tally:
    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._means: dict[str, tuple[float, float]] = {}

    def add(self, name: str, amount: float = 1) -> None:
        self._sums[name] = self._sums.get(name, 0) + amount

    def average(self, name: str, value: SupportsFloat, weight: float = 1) -> None:
        """A value that is not finite has no place in JSON. It is counted instead."""
        if not math.isfinite(value):
            self.add("metrics/not_finite")
        elif weight:
            total, weights = self._means.get(name, (0.0, 0.0))
            self._means[name] = total + float(value) * weight, weights + weight

    def absorb(self, other: "Tally") -> None:
        for name, amount in other._sums.items():
            self.add(name, amount)
        for name, (total, weight) in other._means.items():
            self.average(name, total / weight, weight)

    def values(self) -> dict[str, float]:
        return {**self._sums, **{name: total / weight for name, (total, weight) in self._means.items()}}
