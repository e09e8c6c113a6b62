"""The rows of `metrics.jsonl`, a run's totals, and the budget that ends it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hintrl.support.estimates import Estimate

Metrics = dict[str, float]

ALWAYS_LOGGED = (
    *("loss", "reward/unhinted", "reward/trained", "groups/collapsed", "groups/rescued", "aapo/affinity"),
    *("tokens/sampled", "tokens/trained", "teacher/tokens", "time/step"),
)
SUMMED = (
    *("groups/problems", "groups/collapsed", "groups/rescued", "groups/trained", "tokens/sampled", "tokens/trained"),
    *("teacher/tokens", "teacher/calls", "hints/checked", "hints/leaked", "time/step", "time/eval"),
    *("collapsed/all_wrong", "collapsed/mixed", "collapsed/all_right", "collapsed/taught"),
    *("tools/calls", "tools/failed", "tools/malformed", "tools/timed_out"),
    *("judge/calls", "judge/failures", "flops/total"),
)
FLOP_PARTS = ("flops/sampling", "flops/scoring", "flops/update")


def measured(row: Mapping[str, float]) -> Metrics:
    """Without the means that are 0 only because every row has their keys."""
    has_data = {
        "loss": row.get("groups/trained"),
        "aapo/affinity": "aapo/eur" in row,
        "reward/unhinted": row.get("rollouts/unhinted", row["step"]),
        "reward/trained": row.get("rollouts/returned", row["step"]),
    }
    return {name: value for name, value in row.items() if has_data.get(name, True)}


def totals_after(totals: Mapping[str, float], rows: Sequence[Mapping[str, float]]) -> Metrics:
    return {name: totals.get(name, 0) + sum(row.get(name, 0) for row in rows) for name in SUMMED}


def with_total_flops(metrics: Mapping[str, float]) -> Metrics:
    """The metrics with every part of the FLOPs and their sum, as floats: a tracker's integers have only 64 bits."""
    parts = {name: float(metrics.get(name, 0)) for name in FLOP_PARTS}
    return {**metrics, **parts, "flops/total": sum(parts.values())}


def counts_flops(rows: Sequence[Mapping[str, float]]) -> bool:
    """Whether every step's FLOPs were counted."""
    return all("flops/total" in row for row in rows if row["step"])


def last_evaluation(rows: Sequence[Mapping[str, float]]) -> Mapping[str, float]:
    """The row of the latest evaluation. Empty if there was none."""
    return next((row for row in reversed(rows) if "eval/problems" in row or "eval/accuracy" in row), {})


def last_accuracy(rows: Sequence[Mapping[str, float]]) -> float | None:
    """The accuracy of the latest evaluation, or None if that one has no score."""
    return last_evaluation(rows).get("eval/accuracy")


def reward_in(row: Mapping[str, float]) -> Estimate | None:
    """An evaluation's mean reward with its interval, if it has one."""
    if "eval/reward" not in row:
        return None
    return Estimate(row["eval/reward"], row["eval/reward_low"], row["eval/reward_high"])


def has_graded_rewards(rows: Sequence[Mapping[str, float]]) -> bool:
    """Whether any evaluation's mean reward says more than its accuracy, as it does not if all are 0 or 1."""
    return any(abs(row["eval/reward"] - row.get("eval/accuracy", 0)) > 1e-9 for row in rows if "eval/reward" in row)


@dataclass(frozen=True)
class Budget:
    """When a run ends, and so how far through it a step is. Each field is the config key of that name."""

    steps: int
    max_sampled_tokens: int = 0
    max_hours: float = 0.0
    max_flops: float = 0.0

    def share(self, step: int, totals: Mapping[str, float]) -> float:
        """The share that is used of whichever limit is nearest, after `step` steps that spent `totals`."""
        hours = (totals.get("time/step", 0) + totals.get("time/eval", 0)) / 3600
        shares = [step / self.steps]
        if self.max_sampled_tokens:
            shares.append(totals.get("tokens/sampled", 0) / self.max_sampled_tokens)
        if self.max_hours:
            shares.append(hours / self.max_hours)
        if self.max_flops:
            shares.append(totals.get("flops/total", 0) / self.max_flops)
        return max(shares) if step else 0.0

    def total_steps(self, step: int, totals: Mapping[str, float]) -> int:
        """How many the run will have, at its pace so far. Schedules go by this."""
        share = self.share(step, totals)
        return max(round(step / share), step) if share else self.steps
