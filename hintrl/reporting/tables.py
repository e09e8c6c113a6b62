"""The summary of each arm, and the table of arms by benchmarks."""

import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hintrl.evaluation.statistics import Accuracies, estimate, unpaired_difference
from hintrl.reporting.runs import UNTRAINED, Arm
from hintrl.run.metrics import last_accuracy
from hintrl.support.logs import log

Table = list[list[str]]  # its header first
BySeed = dict[int, Mapping[str, Any]]  # one task's results


class Cell(NamedTuple):
    """A line of the CSV. The difference is from the baseline, on the problems that both have."""

    method: str
    task: str
    seeds: int
    problems: int | None
    accuracy: float
    difference: float | None
    low: float | None
    high: float | None
    accuracy_low: float | None
    accuracy_high: float | None
    seed_std: float | None
    by_seed: Mapping[int, float]


def summary(arms: Sequence[Arm], held_out: Sequence[Cell], baseline: str) -> Table:
    """It has a column of differences only if there are any."""
    header = ["method", "seeds", "steps", "hint-free accuracy", "range", "tokens sampled", "teacher's tokens"]
    gains = {cell.method: cell for cell in held_out if cell.difference is not None}
    table = [[*header, f"over {baseline}"] if gains else header]
    for arm in arms:
        steps = min(run.rows[-1]["step"] if run.rows else 0 for run in arm.runs)
        row = [arm.label, str(len(arm.runs)), f"{steps:,}"]
        scored = list(_held_out(arm).values())
        row += [f"{statistics.fmean(scored):.3f}", f"{min(scored):.3f} to {max(scored):.3f}"] if scored else ["", ""]
        for name in ("tokens/sampled", "teacher/tokens"):
            row.append(f"{statistics.fmean(run.totals[name] for run in arm.runs):,.0f}")
        if gains:
            gain = gains.get(arm.label)
            row.append(f"{gain.difference:+.3f} [{gain.low:+.3f}, {gain.high:+.3f}]" if gain else "")
        table.append(row)
    return table


def held_out_cells(arms: Sequence[Arm], baseline: str) -> list[Cell]:
    """Training keeps no score for each problem, so the differences are not paired."""
    scored = {arm.label: arm for arm in arms if _held_out(arm)}
    cells = []
    for label, arm in scored.items():
        other = None
        if baseline == UNTRAINED:
            other = _accuracies_at_start(arm)
        elif baseline in scored and label != baseline:
            other = _accuracies(scored[baseline])
        gain, low, high = unpaired_difference(_accuracies(arm), other) if other else (None, None, None)
        by_seed = _held_out(arm)
        mean = statistics.fmean(by_seed.values())
        spread = _spread(by_seed)
        cells.append(Cell(label, "held out", len(by_seed), None, mean, gain, low, high, None, None, spread, by_seed))
    return cells


def benchmark_cells(arms: Sequence[Arm], untrained: Mapping[str, Any], baseline: str) -> list[Cell]:
    results: dict[tuple[str, str], BySeed] = {(UNTRAINED, task): {0: scored} for task, scored in untrained.items()}
    for arm in arms:
        for run in arm.runs:
            for task, scored in run.benchmarks.items():
                results.setdefault((arm.label, task), {})[run.config["seed"]] = scored
    _warn_of_unequal_terms(results)
    cells = []
    for (label, task), own in results.items():
        if not (problems := _shared_problems(own)):
            continue
        other = results.get((baseline, task), {}) if label != baseline else {}
        paired = _shared_problems(own, other) if other else []
        gain, least, most = estimate(_scores(own, paired), _scores(other, paired)) if paired else (None, None, None)
        mean, low, high = estimate(table := _scores(own, problems))
        by_seed = dict(zip(own, map(statistics.fmean, table), strict=True)) if label != UNTRAINED else {}
        counts = len(own), len(problems)
        cells.append(Cell(label, task, *counts, mean, gain, least, most, low, high, _spread(by_seed), by_seed))
    return cells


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


def _held_out(arm: Arm) -> dict[int, float]:
    return {run.config["seed"]: score for run in arm.runs if (score := last_accuracy(run.rows)) is not None}


def _accuracies(arm: Arm) -> Accuracies:
    return Accuracies(list(_held_out(arm).values()), _problem_count(arm))


def _accuracies_at_start(arm: Arm) -> Accuracies | None:
    rows = [row for run in arm.runs for row in run.rows if row["step"] == 0 and "eval/accuracy" in row]
    return Accuracies([row["eval/accuracy"] for row in rows], _problem_count(arm)) if rows else None


def _problem_count(arm: Arm) -> float:
    """How many problems of one set would be as precise. Several sets count equally, whatever their sizes."""
    row = next((row for run in arm.runs for row in run.rows if "eval/problems" in row), {"eval/problems": 1})
    by_set = [count for name, count in row.items() if re.fullmatch(r"eval/.+/problems", name)]
    return len(by_set) * statistics.harmonic_mean(by_set) if by_set else row["eval/problems"]


def _spread(by_seed: Mapping[int, float]) -> float | None:
    return statistics.stdev(by_seed.values()) if len(by_seed) > 1 else None


def _shared_problems(*arms: BySeed) -> list[str]:
    return sorted(set.intersection(*(set(scored["by_problem"]) for arm in arms for scored in arm.values())))


def _scores(arm: BySeed, problems: Sequence[str]) -> list[list[float]]:
    return [[scored["by_problem"][name] for name in problems] for scored in arm.values()]


def _warn_of_unequal_terms(results: Mapping[tuple[str, str], BySeed]) -> None:
    for task in dict.fromkeys(task for _, task in results):
        runs = [scored for (_, name), arm in results.items() if name == task for scored in arm.values()]
        terms = [{**x.get("sampling", {}), **x.get("grading", {}), "problems": len(x["by_problem"])} for x in runs]
        compared = ("problems", "answers", "repeats", "temperature", "top_p", "top_k", "max_new_tokens", "extract")
        if unequal := [key for key in compared if len({term.get(key) for term in terms}) > 1]:
            log.warning("The runs were not evaluated alike on %s: they differ in %s.", task, ", ".join(unequal))
