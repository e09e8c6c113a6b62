"""Curves of an arm: the mean over its seeds, with the lowest and the highest."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hintrl.reporting.runs import Arm, Run
from hintrl.workdir.metrics import measured

MOST_POINTS = 200
MOST_FOLDED_POINTS = 100
ACCURACY = "eval/accuracy"
HINTS_USED = "hints/used/"
# Beside those of CHARTS, these are not folded away: each set's and each source's score, and the user's own metrics.
IN_VIEW = re.compile(r"eval/.+/accuracy|mix/.+/reward|(method|loss|rewards)/.+")
# (title, the x axis, metrics). One that ends in / stands for all that start so.
CHARTS = [
    ("Hint-free accuracy", "step", [ACCURACY]),
    ("Hint-free accuracy for the tokens", "tokens sampled", [ACCURACY]),
    ("Hint-free reward", "step", ["eval/reward", "eval/reward_low", "eval/reward_high"]),
    ("Held-out loss", "step", ["eval/loss"]),
    ("Unhinted and trained reward", "step", ["reward/unhinted", "reward/trained"]),
    ("Collapsed and rescued groups", "step", ["groups/collapsed", "groups/rescued"]),
    ("What became of collapsed groups", "step", ["collapsed/all_wrong", "collapsed/mixed", "collapsed/all_right"]),
    ("Problems that gave a gradient", "step", ["groups/learnt_from", "groups/problems"]),
    ("Gradient norm", "step", ["optim/grad_norm"]),
    ("Change of the weights", "step", ["optim/weight_change"]),
    ("Response length", "step", ["response/length", "eval/length"]),
    ("Outcomes", "step", ["outcome/"]),
    ("The hint writer's reward", "step", ["writer/reward"]),
    ("Share of problems hinted", "step", ["hints/share"]),
    ("Chance that a group has a gradient", "step", ["groups/gradient_chance"]),
    ("Share of problems never solved", "step", ["problems/never_solved"]),
    ("Hints by level", "step", [HINTS_USED]),
    ("Rescue rate by level", "step", ["hints/rescue_rate/"]),
    ("Hint level", "step", ["method/level"]),
    ("Affinity, EUR and UC", "step", ["aapo/affinity", "aapo/eur", "aapo/uc"]),
    ("Entropy", "step", ["policy/entropy_unhinted", "policy/entropy_hinted", "trainer_entropy/"]),
    ("Distillation and supervision", "step", ["distil/", "supervised/"]),
    ("Turns of an episode", "step", ["episode/turns", "eval/turns"]),
    ("Tool calls", "step", ["tools/"]),
    ("Leaks", "step", ["hints/leaked", "hints/dropped"]),
    ("Seconds by phase", "step", ["time/sample", "time/update", "time/eval"]),
]


def charts(arms: Sequence[Arm]) -> list[dict[str, Any]]:
    """One for every metric that was measured. Those with a `section` are folded away under it."""
    rows = {run.name: list(_measured_rows(run)) for arm in arms for run in arm.runs}
    logged = sorted({name for some in rows.values() for _, row in some for name in row} - {"step"})
    drawn = []
    for title, axis, names, section in _planned(logged):
        lines = []
        for arm, name in itertools.product(arms, names):
            points = MOST_FOLDED_POINTS if section else MOST_POINTS
            line = _across_seeds([_points(rows[run.name], name, axis, points) for run in arm.runs])
            if line:
                lines.append({"arm": arm.label, "metric": name, **line})
        if lines:
            drawn.append({"title": title, "axis": axis, "metrics": names, "section": section, "lines": lines})
    return drawn


def _planned(logged: Sequence[str]) -> Iterator[tuple[str, str, list[str], str]]:
    """Each chart's title, x axis, metrics and section."""
    charted = set()
    for title, axis, wanted in CHARTS:
        names = [name for want in wanted for name in logged if _stands_for(want, name)]
        charted.update(names)
        yield title, axis, names, ""
    for name in logged:
        if name not in charted:
            yield name, "step", [name], "" if IN_VIEW.fullmatch(name) else name.partition("/")[0]


def _stands_for(wanted: str, name: str) -> bool:
    return name.startswith(wanted) if wanted.endswith("/") else name == wanted


def all_points(arms: Sequence[Arm]) -> Iterator[tuple[Any, ...]]:
    """Every measured value of every seed."""
    for arm in arms:
        for run in arm.runs:
            for tokens, row in _measured_rows(run):
                where = arm.label, run.config["seed"], row["step"], tokens
                yield from ((*where, name, value) for name, value in row.items() if name != "step")


def _measured_rows(run: Run) -> Iterator[tuple[float, dict[str, float]]]:
    """Each measured row, with the tokens sampled so far. Step 0 trains nothing, so only its evaluation counts."""
    tokens = 0.0
    for row in run.rows:
        tokens = row.get("tokens/sampled_so_far", tokens + row.get("tokens/sampled", 0))
        yield (
            tokens,
            measured(row) if row["step"] else {k: x for k, x in row.items() if k.startswith(("eval/", "step"))},
        )


def _points(rows: Sequence[tuple[float, dict[str, float]]], name: str, axis: str, most: int) -> np.ndarray:
    """[n, 2], with NaN where a step measured nothing or its row is lost. A long curve is averaged in equal spans."""
    if name.startswith("eval/") or name == "time/eval":
        evaluated = [
            (row["step"] if axis == "step" else tokens, row)
            for tokens, row in rows
            if "eval/problems" in row or name in row
        ]
        points = np.array([(x, row.get(name, np.nan)) for x, row in evaluated])
    else:
        absent = 0 if name.startswith(HINTS_USED) and any(name in row for _, row in rows) else np.nan  # it is a count
        values = {row["step"]: row.get(name, absent) for _, row in rows}
        points = np.array([(step, values.get(step, np.nan)) for step in range(1, int(max(values, default=0)) + 1)])
    if len(points) <= most:
        return points
    return np.array([_ignoring_gaps(np.nanmean, span) for span in np.array_split(points, most)])


def _across_seeds(curves: Sequence[np.ndarray]) -> dict[str, Any] | None:
    """A curve over the seeds, as far as every seed has come. A mean that loses seeds along the way would jump."""
    if not (curves := [curve for curve in curves if len(curve) and np.isfinite(curve[:, 1]).any()]):
        return None
    x = min(curves, key=lambda curve: curve[-1, 0])[:, 0]
    y = np.array([np.interp(x, *curve.T) for curve in curves])
    summaries: dict[str, Any] = {
        "mean": np.nanmean,
        **({"low": np.nanmin, "high": np.nanmax} if len(curves) > 1 else {}),
    }
    parts = {"x": x, **{name: _ignoring_gaps(summary, y) for name, summary in summaries.items()}}
    line = {name: [None if np.isnan(v) else float(f"{v:.5g}") for v in values] for name, values in parts.items()}
    return {**line, "dotted": len(x) == 1 or None in line["mean"]}  # a point between two gaps has no line


def _ignoring_gaps(summary: Callable[..., np.ndarray], table: np.ndarray) -> np.ndarray:
    """A statistic of each column, without its gaps. One that is all gaps stays a gap."""
    empty = np.isnan(table).all(0)
    return np.where(empty, np.nan, summary(np.where(empty, 0, table), axis=0))
