"""The charts of the metrics that training logged."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hintrl.reporting import costs
from hintrl.reporting.charts import COLOURS, Chart, Series, colour_of, over_seeds, rounded
from hintrl.reporting.runs import Arm, Run
from hintrl.workdir import migrations
from hintrl.workdir.metrics import measured

MOST_POINTS = 150_000  # of a page's curves together. Beyond that, steps are averaged in spans
WINDOWS = 20  # about so many windows of smoothing fit in a run
HINTS_USED = "hints/used/"
RESCUED_AT = "hints/rescue_rate/"
UNCOLLAPSED = "groups/uncollapsed"  # computed here
UNLOGGED = {"step", UNCOLLAPSED}
# Beside those of NAMED, these are not folded away: each set's and each source's score, and the user's own metrics.
IN_VIEW = re.compile(r"eval/.+/accuracy|mix/.+/reward|(method|loss|rewards)/.+")
PERCENTAGES = re.compile(
    rf"eval/(.+/)?accuracy|hints/share|{RESCUED_AT}.+|problems/never_solved|groups/gradient_chance"
)
Row = Mapping[str, float]


class Named(NamedTuple):
    tab: str
    title: str
    note: str = ""


NAMED = {
    "eval/accuracy": Named("Training", "Hint-free accuracy", "On held-out problems, which are never trained on."),
    "eval/reward": Named("Training", "Hint-free reward", "On held-out problems."),
    "eval/loss": Named("Training", "Held-out loss", "The mean -log p of the reference's tokens."),
    "reward/unhinted": Named("Training", "Reward without a hint", "Of each training problem's first rollouts."),
    "reward/trained": Named("Training", "Reward that was trained on", "A hint can raise it while nothing is learnt."),
    "groups/learnt_from": Named("Training", "Problems that gave a gradient", "Of those in a step."),
    "response/length": Named("Training", "Response length", "In tokens."),
    "policy/entropy_unhinted": Named("Training", "Entropy without a hint", "Near 0, the model has stopped exploring."),
    "optim/grad_norm": Named("Training", "Gradient norm", "Before it is clipped."),
    "episode/turns": Named("Training", "Turns of an episode"),
    "tools/calls": Named("Training", "Tool calls", "In a step."),
    "hints/share": Named("Hints", "Share of problems hinted", "It falls as the model learns to do without."),
    "problems/never_solved": Named(
        "Hints", "Share of problems never solved", "Of those trained on, with a hint or without."
    ),
    "hints/leaked": Named("Hints", "Hints that leaked", "They gave away the answer, or copied the solution."),
    "aapo/affinity": Named("Hints", "Affinity", "AAPO's measure of how near its rollouts are to the policy's own."),
    "writer/reward": Named("Hints", "The hint writer's reward"),
}


class Stack(NamedTuple):
    named: Named
    of_what: str
    parts: Mapping[str, tuple[str, str]]  # each metric's label and colour, from the bottom up


FATES = Stack(
    Named(
        "Hints",
        "What became of collapsed groups",
        "A group is the rollouts of one problem. It collapses if none is correct, and then gives GRPO no gradient. "
        "A retry rescues it by becoming mixed or all right. Distillation teaches it without a correct rollout.",
    ),
    "groups",
    {
        "collapsed/all_wrong": ("stayed all wrong", "#d55e00"),
        "collapsed/taught": ("taught by distillation", "#cc79a7"),
        "collapsed/mixed": ("rescued: mixed", "#0072b2"),
        "collapsed/all_right": ("rescued: all right", "#56b4e9"),
        UNCOLLAPSED: ("did not collapse", "#dde2e9"),
    },
)
OUTCOMES = Stack(
    Named("Training", "Outcomes", "The verdicts on all rollouts of training, with a hint or without."),
    "rollouts",
    {
        "outcome/correct": ("correct", "#009e73"),
        "outcome/wrong": ("wrong", "#dde2e9"),
        "outcome/no_answer": ("gave no answer", "#e69f00"),
        "outcome/cut_off": ("cut off at the cap", "#d55e00"),
        "outcome/timed_out": ("the checker timed out", "#cc79a7"),
        "outcome/checker_error": ("the checker failed", "#444444"),
    },
)
LEVELS = Named("Hints", "Hints by level", "The last hint that each hinted problem was given. A higher level says more.")


class Curves:
    """The arms' metrics by step. One `span` and one `window` hold for all, so that they look alike."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        self._arms = arms
        self._x_label = "step of the last stage" if any(arm.runs[0].earlier for arm in arms) else "step"
        self._labels = [arm.label for arm in arms]
        self._rows = {run.name: list(_measured_rows(run)) for arm in arms for run in arm.runs}
        self._logged = sorted({name for rows in self._rows.values() for row in rows for name in row} - UNLOGGED)
        points = sum(len(row) for arm in arms for row in self._rows[arm.runs[0].name])
        self.span = max(math.ceil(points / MOST_POINTS), 1)  # steps in a point
        steps = statistics.median_low(len(rows) for rows in self._rows.values())
        self.window = int(steps / self.span / WINDOWS) // 2 * 2 + 1  # points in the moving mean

    def charts(self) -> list[Chart]:
        """A chart for every metric that was measured."""
        levels = [name for name in self._logged if name.startswith(HINTS_USED)]
        by_level = {name: (_level(name), COLOURS[at % len(COLOURS)]) for at, name in enumerate(levels)}
        stacks = [self._stack(stack) for stack in (FATES, Stack(LEVELS, "hinted problems", by_level), OUTCOMES)]
        named = [name for name in NAMED if name in self._logged]
        others = [name for name in self._logged if name not in NAMED]
        charts = [self._for_the_cost(), *map(self._lines, named), *stacks, *map(self._lines, others)]
        return [chart for chart in charts if chart.series]

    def _for_the_cost(self) -> Chart:
        cost = costs.cost_of(self._arms)
        series = []
        for arm in self._arms:
            curves = costs.learning_curves(arm, cost)
            if curves:
                x, y = curves
                series.append(over_seeds(arm.label, colour_of(arm.label, self._labels), rounded(x), 100 * y))
        note = "FLOPs count prompts, hints, retries, scoring, updates and a local teacher, through all stages."
        if cost is costs.TOKENS:
            note = "Some runs did not count their FLOPs. Tokens leave out prompts and scoring, which flatters hints."
        return Chart("Hint-free accuracy for the cost", note, "Result", cost.name, "held-out accuracy (%)", series)

    def _lines(self, name: str) -> Chart:
        named = NAMED.get(name, Named("Training", name))
        if name.startswith(RESCUED_AT):
            named = Named("Hints", f"Rescue rate: {_level(name)}", "Hinted groups that had a correct rollout.")
        is_folded = named.title == name and not IN_VIEW.fullmatch(name)
        is_percentage = bool(PERCENTAGES.fullmatch(name))
        series = [self._series(arm, name, 100 if is_percentage else 1, absent=math.nan) for arm in self._arms]
        return Chart(
            title=named.title,
            note=named.note,
            tab=named.tab,
            x_label=self._x_label,
            y_label="%" if is_percentage else "",
            series=list(filter(None, series)),
            metrics=[name],
            section=name.partition("/")[0] if is_folded else "",
            is_smoothed=not _is_of_evaluation(name),
        )

    def _stack(self, stack: Stack) -> Chart:
        """The parts stay counts, so that they are smoothed before they become shares."""
        series = []
        for arm in self._arms:
            is_counted = any(name in row for name in stack.parts for row in self._rows[arm.runs[0].name])
            for name, (label, colour) in stack.parts.items() if is_counted else ():
                part = self._series(arm, name, 1, absent=0)
                if part and any(part.y):
                    series.append(replace(part, name=label, colour=colour, low=None, high=None))
        named = stack.named
        y_label = f"% of {stack.of_what}"
        return Chart(named.title, named.note, named.tab, self._x_label, y_label, series, "stack", is_smoothed=True)

    def _series(self, arm: Arm, name: str, scale: float, absent: float) -> Series | None:
        curves = [self._points(self._rows[run.name], name, absent) for run in arm.runs]
        curves = [curve for curve in curves if np.isfinite(curve[:, 1]).any()]
        if not curves:
            return None
        x, y = costs.on_common_axis(curves)
        return over_seeds(arm.label, colour_of(arm.label, self._labels), rounded(x), scale * y)

    def _points(self, rows: Sequence[Row], name: str, absent: float) -> np.ndarray:
        """[n, 2], with NaN where a step's row is lost. `absent` stands for a metric that a row lacks."""
        if _is_of_evaluation(name):
            values = {row["step"]: row.get(name, absent) for row in rows if "eval/problems" in row or name in row}
        else:
            found = {row["step"]: row.get(name, absent) for row in rows}
            values = {step: found.get(step, math.nan) for step in range(1, int(max(found, default=0)) + 1)}
        x, y = np.array(list(values.items()), float).reshape(-1, 2).T
        spans = np.unique(np.ceil(x / self.span), return_inverse=True)[1]
        counts = np.bincount(spans, ~np.isnan(y))
        means = np.bincount(spans, np.nan_to_num(y)) / np.where(counts, counts, np.nan)
        return np.stack([np.bincount(spans, x) / np.bincount(spans), means], axis=1)


def all_points(arms: Sequence[Arm]) -> Iterator[tuple[Any, ...]]:
    """Every measured value of every seed."""
    for arm in arms:
        for run in arm.runs:
            for tokens, row in zip(costs.spent_by_row(run, costs.TOKENS), _measured_rows(run), strict=True):
                where = arm.label, run.config["seed"], row["step"], tokens
                yield from ((*where, name, x) for name, x in row.items() if name not in UNLOGGED)


def _measured_rows(run: Run) -> Iterator[Row]:
    """Step 0 trains nothing, so only its evaluation counts."""
    for row in run.rows:
        if not row["step"]:
            yield {name: x for name, x in row.items() if name.startswith(("eval/", "step"))}
            continue
        row = migrations.with_taught_groups(measured(row))
        if "collapsed/all_wrong" in row and row["tokens/sampled"]:
            row[UNCOLLAPSED] = row["groups/problems"] - row["groups/collapsed"]
        yield row


def _is_of_evaluation(name: str) -> bool:
    return name.startswith("eval/") or name == "time/eval"


def _level(metric: str) -> str:
    return metric.split("/", 2)[2].replace("_", " ")
