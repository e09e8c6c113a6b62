"""The summary of each arm, and the table of arms by benchmarks."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from scipy import stats

from hintrl.reporting.runs import Arm

Table = list[list[str]]  # its header first
ByProblem = dict[str, dict[str, float]]  # by task and problem


class Cell(NamedTuple):
    """A line of the CSV. The difference is from the baseline, on the problems that both have."""

    method: str
    task: str
    seeds: int
    problems: int
    accuracy: float
    difference: float | None
    low: float | None
    high: float | None


def summary(arms: Sequence[Arm]) -> Table:
    table = [["method", "seeds", "steps", "hint-free accuracy", "range", "tokens sampled", "teacher's tokens"]]
    for arm in arms:
        scores = [
            next((r["eval/accuracy"] for r in reversed(run.rows) if "eval/accuracy" in r), None) for run in arm.runs
        ]
        scored = [score for score in scores if score is not None]
        steps = min(run.rows[-1]["step"] if run.rows else 0 for run in arm.runs)
        costs = [
            f"{statistics.fmean(sum(row.get(name, 0) for row in run.rows) for run in arm.runs):,.0f}"
            for name in ("tokens/sampled", "teacher/tokens")
        ]
        accuracy = (
            [f"{statistics.fmean(scored):.3f}", f"{min(scored):.3f} to {max(scored):.3f}"] if scored else ["", ""]
        )
        table.append([arm.label, str(len(arm.runs)), f"{steps:,}", *accuracy, *costs])
    return table


def benchmark_cells(arms: Sequence[Arm], untrained: Mapping[str, Any], baseline: str) -> list[Cell]:
    """Each problem's score is first averaged over seeds, so an interval covers the choice of problems, not of seeds."""
    evaluated = {"untrained": [untrained] if untrained else []}
    evaluated |= {arm.label: [run.benchmarks for run in arm.runs if run.benchmarks] for arm in arms}
    scores = {label: _mean_over_seeds(results) for label, results in evaluated.items()}
    cells = []
    for label, tasks in scores.items():
        for task, own in tasks.items():
            other = scores.get(baseline, {}).get(task, {}) if label != baseline else {}
            paired = paired_interval([own[name] - other[name] for name in own if name in other])
            seeds = sum(task in result for result in evaluated[label])
            cells.append(Cell(label, task, seeds, len(own), statistics.fmean(own.values()), *paired))
    return cells


def paired_interval(differences: Sequence[float]) -> tuple[float | None, float | None, float | None]:
    """The mean, and Student's 95% interval for it."""
    if len(differences) < 2:
        return None, None, None
    mean, count = statistics.fmean(differences), len(differences)
    reach = float(stats.t.ppf(0.975, count - 1)) * statistics.stdev(differences) / math.sqrt(count)
    return mean, mean - reach, mean + reach


def benchmark_table(cells: Sequence[Cell]) -> Table:
    def text(cell: Cell) -> str:
        if cell.difference is None or cell.low is None or cell.high is None:
            return f"{100 * cell.accuracy:.1f}"
        return (
            f"{100 * cell.accuracy:.1f} ({100 * cell.difference:+.1f} [{100 * cell.low:+.1f}, {100 * cell.high:+.1f}])"
        )

    methods, tasks = (list(dict.fromkeys(cell[part] for cell in cells)) for part in (0, 1))
    texts = {(cell.method, cell.task): text(cell) for cell in cells}
    rows = [[str(method), *(texts.get((method, task), "") for task in tasks)] for method in methods]  # type: ignore[arg-type]
    return [["method", *map(str, tasks)], *rows] if rows else []


def _mean_over_seeds(results: Sequence[Mapping[str, Any]]) -> ByProblem:
    gathered: dict[str, dict[str, list[float]]] = {}
    for result in results:
        for task, scored in result.items():
            for name, score in scored["by_problem"].items():
                gathered.setdefault(task, {}).setdefault(name, []).append(score)
    return {task: {name: statistics.fmean(x) for name, x in problems.items()} for task, problems in gathered.items()}
