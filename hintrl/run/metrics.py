"""The rows of `metrics.jsonl`: which keys they promise, which of those were measured, and a run's totals."""

from collections.abc import Mapping, Sequence

Metrics = dict[str, float]

ALWAYS_LOGGED = (
    *("loss", "reward/unhinted", "reward/trained", "groups/collapsed", "groups/rescued", "aapo/affinity"),
    *("tokens/sampled", "tokens/trained", "teacher/tokens", "time/step"),
)
SUMMED = (
    *("groups/problems", "groups/collapsed", "groups/rescued", "groups/trained", "tokens/sampled", "tokens/trained"),
    *("teacher/tokens", "teacher/calls", "hints/checked", "hints/leaked", "time/step", "time/eval"),
    *("collapsed/all_wrong", "collapsed/mixed", "collapsed/all_right"),
    *("tools/calls", "tools/failed", "tools/malformed", "tools/timed_out"),
)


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


def last_evaluation(rows: Sequence[Mapping[str, float]]) -> Mapping[str, float]:
    """The row of the latest evaluation. Empty if there was none."""
    return next((row for row in reversed(rows) if "eval/problems" in row or "eval/accuracy" in row), {})


def last_accuracy(rows: Sequence[Mapping[str, float]]) -> float | None:
    """Of the latest evaluation, or None if that one has no score."""
    return last_evaluation(rows).get("eval/accuracy")
