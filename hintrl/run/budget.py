"""When a run ends, and so how far through it a step is."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """The config describes each field."""

    steps: int
    max_sampled_tokens: int = 0
    max_hours: float = 0.0

    def share(self, step: int, totals: Mapping[str, float]) -> float:
        """The share that is used of whichever limit is nearest, after `step` steps that spent `totals`."""
        hours = (totals.get("time/step", 0) + totals.get("time/eval", 0)) / 3600
        shares = [step / self.steps]
        if self.max_sampled_tokens:
            shares.append(totals.get("tokens/sampled", 0) / self.max_sampled_tokens)
        if self.max_hours:
            shares.append(hours / self.max_hours)
        return max(shares) if step else 0.0

    def total_steps(self, step: int, totals: Mapping[str, float]) -> int:
        """How many the run will have, at its pace so far. Schedules go by this."""
        share = self.share(step, totals)
        return max(round(step / share), step) if share else self.steps
