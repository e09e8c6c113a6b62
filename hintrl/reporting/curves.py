"""Curves of an arm: the mean over its seeds, with the lowest and the highest."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hintrl.reporting.runs import Arm, Run

MOST_POINTS = 200
ACCURACY = "eval/accuracy"
# (title, the x axis, metrics). One that ends in / stands for all that start so.
CHARTS = [
    ("Hint-free accuracy", "step", [ACCURACY]),
    ("Hint-free accuracy for the tokens", "tokens sampled", [ACCURACY]),
    ("Unhinted and trained reward", "step", ["reward/unhinted", "reward/trained"]),
    ("Collapsed and rescued groups", "step", ["groups/collapsed", "groups/rescued"]),
    ("Share of problems hinted", "step", ["hints/share"]),
    ("Rescue rate by level", "step", ["hints/rescue_rate/"]),
    ("Hint level", "step", ["method/level"]),
    ("Affinity, EUR and UC", "step", ["aapo/affinity", "aapo/eur", "aapo/uc"]),
    ("Entropy", "step", ["policy/entropy_unhinted", "policy/entropy_hinted"]),
    ("Leaks", "step", ["hints/leaked", "hints/dropped"]),
    ("Seconds by phase", "step", ["time/sample", "time/update", "time/eval"]),
]


def charts(arms: Sequence[Arm]) -> list[dict[str, Any]]:
    logged = sorted({name for arm in arms for run in arm.runs for row in run.rows for name in row})
    by_set = [(name, "step", [name]) for name in logged if name.endswith("/accuracy") and name.startswith("eval/")]
    drawn = []
    for title, axis, wanted in [*CHARTS, *(chart for chart in by_set if chart[0] != ACCURACY)]:
        names = [
            name for want in wanted for name in logged if name == want or (want[-1] == "/" and name.startswith(want))
        ]
        lines = [
            {"arm": arm.label, "metric": name, **line}
            for arm in arms
            for name in names
            if (line := _across_seeds([_points(run, name, axis) for run in arm.runs]))
        ]
        if lines:
            drawn.append({"title": title, "axis": axis, "metrics": names, "lines": lines})
    return drawn


def _points(run: Run, name: str, axis: str) -> np.ndarray:
    """[n, 2]. A long curve is averaged in equal spans. Step 0 trains nothing, so only its evaluation counts."""
    spent = itertools.accumulate(row["tokens/sampled"] for row in run.rows)
    points = np.array(
        [
            (row["step"] if axis == "step" else tokens, row[name])
            for row, tokens in zip(run.rows, spent, strict=True)
            if name in row and (row["step"] or name.startswith("eval/"))
        ]
    )
    if len(points) <= MOST_POINTS:
        return points
    return np.array([span.mean(0) for span in np.array_split(points, MOST_POINTS)])


def _across_seeds(curves: Sequence[np.ndarray]) -> dict[str, Any] | None:
    """Only as far as every seed has come: a mean that loses seeds along the way would jump."""
    if not (curves := [curve for curve in curves if len(curve)]):
        return None
    x = min(curves, key=lambda curve: curve[-1, 0])[:, 0]
    y = np.array([np.interp(x, *curve.T) for curve in curves])
    parts = {"x": x, "mean": y.mean(0), **({"low": y.min(0), "high": y.max(0)} if len(curves) > 1 else {})}
    return {name: [float(f"{value:.5g}") for value in values] for name, values in parts.items()}
