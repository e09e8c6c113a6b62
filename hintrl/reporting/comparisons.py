"""Each arm's scores, and their differences from a baseline that was evaluated alike."""

import itertools
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hintrl.reporting.runs import UNTRAINED, Arm, StoredScore
from hintrl.support.estimates import Accuracies, estimate_average, unpaired_difference
from hintrl.support.logs import log
from hintrl.workdir.identity import Identity, scoring_differences
from hintrl.workdir.metrics import last_accuracy, last_evaluation

HELD_OUT = "held out"
AVERAGES = {"in": "in distribution", "out": "out of distribution", None: "average"}  # by the tasks' distribution
BySeed = dict[int, StoredScore]  # one task's results
Benchmarks = dict[tuple[str, str], BySeed]  # by arm and task


class Cell(NamedTuple):
    """A line of the CSV. The difference is from the baseline, if both were evaluated alike."""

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
    step: int | str  # of the weights that were scored; a range if the seeds' differ
    by_seed: Mapping[int, float]
    is_of_one_seed: bool  # or its baseline is, so that the difference says nothing of other seeds


def held_out_cells(arms: Sequence[Arm], baseline: str) -> list[Cell]:
    """Training keeps no score for each problem, so the differences are not paired."""
    scored = {arm.label: arm for arm in arms if _held_out(arm)}
    cells = []
    for label, arm in scored.items():
        other = None
        if baseline == UNTRAINED:
            other = _accuracies_at_start(arm)
        elif baseline in scored and label != baseline and _is_comparable(arm, scored[baseline]):
            other = _accuracies(scored[baseline])
        gain, low, high = unpaired_difference(_accuracies(arm), other) if other else (None, None, None)
        by_seed = _held_out(arm)
        mean = statistics.fmean(by_seed.values())
        step = span_of(int(last_evaluation(run.rows)["step"]) for run in arm.runs if run.config["seed"] in by_seed)
        scores = mean, gain, low, high, None, None, _spread(by_seed)
        is_of_one_seed = len(by_seed) == 1 or bool(other and len(other.by_seed) == 1)
        cells.append(Cell(label, HELD_OUT, len(by_seed), None, *scores, step, by_seed, is_of_one_seed))
    return cells


def benchmark_cells(arms: Sequence[Arm], results: Benchmarks, baseline: str) -> list[Cell]:
    """A cell for each arm on each task, and then on each average of which it has all tasks."""
    started_from = {arm.label: arm.runs[0].initial_model for arm in arms}
    columns = {task: [task] for _, task in results} | _averaged_tasks(results)
    cells = []
    for label, (column, tasks) in itertools.product(dict.fromkeys(label for label, _ in results), columns.items()):
        own = _of_same_weights(results, label, tasks)
        other = _of_same_weights(results, baseline, tasks) if label != baseline else []
        models = {scored.model for by_seed in other for scored in by_seed.values()}
        if baseline == UNTRAINED and other and models - {"", started_from[label]}:
            other = []  # it is another model, and not this one before its training
        if own:
            cells.append(_cell(label, column, own, other, baseline))
    return cells


def _averaged_tasks(results: Benchmarks) -> dict[str, list[str]]:
    """The tasks of each average. One that stands apart, as `TASK #2`, is in none."""
    sides = {task: next(iter(by_seed.values())).distribution for (_, task), by_seed in results.items()}
    sides = {task: side for task, side in sides.items() if not re.search(r" #\d+$", task)}
    wanted = ["in", "out"] if any(sides.values()) else [None]
    found = {AVERAGES[side]: [task for task in sides if sides[task] == side] for side in wanted}
    return {name: tasks for name, tasks in found.items() if tasks and len(sides) > 1 and name not in sides}


def _of_same_weights(results: Benchmarks, label: str, tasks: Sequence[str]) -> list[BySeed]:
    """An arm's results on each task, if it has the same seeds and steps on all. Otherwise none."""
    found = [results.get((label, task), {}) for task in tasks]
    steps = [{seed: scored.step for seed, scored in by_seed.items()} for by_seed in found]
    return found if found[0] and all(some == steps[0] for some in steps) else []


def _cell(label: str, column: str, own: Sequence[BySeed], other: Sequence[BySeed], baseline: str) -> Cell:
    problems = [_shared_problems(ours, *other[at : at + 1]) for at, ours in enumerate(own)]
    tables = list(map(_scores, own, problems))
    gain, least, most = estimate_average(tables, list(map(_scores, other, problems))) if other else (None, None, None)
    mean, low, high = estimate_average(tables)
    means = np.mean([np.mean(table, axis=1) for table in tables], axis=0).tolist()
    by_seed = dict(zip(own[0], means, strict=True)) if label != UNTRAINED else {}
    step = span_of(scored.step for scored in own[0].values())
    is_of_one_seed = len(by_seed) == 1 or (baseline != UNTRAINED and bool(other) and len(other[0]) == 1)
    scores = mean, gain, least, most, low, high, _spread(by_seed)
    return Cell(label, column, len(own[0]), sum(map(len, problems)), *scores, step, by_seed, is_of_one_seed)


def benchmark_results(arms: Sequence[Arm], untrained: Mapping[str, StoredScore]) -> Benchmarks:
    """By arm and task. Evaluations that share a task's name, but not its problems or settings, are different tasks."""
    found = [(UNTRAINED, 0, untrained)]
    found += [(arm.label, run.config["seed"], run.benchmarks) for arm in arms for run in arm.runs]
    columns: dict[str, list[Identity]] = {}
    results: Benchmarks = {}
    for label, seed, benchmarks in found:
        for task, benchmark in benchmarks.items():
            results.setdefault((label, _column_for(task, benchmark.scoring, columns)), {})[seed] = benchmark
    return results


def why_unlike(arm: Arm, baseline: Arm) -> str:
    """How their held-out problems or settings differ, or "" if each run of either has its like in the other."""
    for one, other in ((arm, baseline), (baseline, arm)):
        for run in one.runs:
            unlike = min((scoring_differences(run.scoring, rival.scoring) for rival in other.runs), key=len)
            if unlike:
                return unlike[0]
    return ""


def _is_comparable(arm: Arm, baseline: Arm) -> bool:
    unlike = why_unlike(arm, baseline)
    if unlike:
        log.warning(
            "%s is not compared with %s: they were not evaluated alike (%s).", arm.label, baseline.label, unlike
        )
    return not unlike


def _column_for(task: str, scoring: Identity, columns: dict[str, list[Identity]]) -> str:
    """The first column of the task whose evaluations are like this one, which joins it."""
    for number in itertools.count(1):
        name = task if number == 1 else f"{task} #{number}"
        if name not in columns and number > 1:
            unlike = next(filter(None, (scoring_differences(other, scoring) for other in columns[task])))
            log.warning(
                "The runs were not evaluated alike on %s (%s), so %s stands apart.", task, "; ".join(unlike), name
            )
        if not any(scoring_differences(other, scoring) for other in columns.setdefault(name, [])):
            break
    columns[name].append(scoring)
    return name


def span_of(steps: Iterable[int | str]) -> int | str:
    distinct = list(dict.fromkeys(steps))
    if len(distinct) == 1:
        return distinct[0]
    numbers = [step for step in distinct if isinstance(step, int)]
    return f"{min(numbers)} to {max(numbers)}" if numbers == distinct else ", ".join(map(str, distinct))


def _held_out(arm: Arm) -> dict[int, float]:
    return {run.config["seed"]: score for run in arm.runs if (score := last_accuracy(run.rows)) is not None}


def _accuracies(arm: Arm) -> Accuracies:
    return Accuracies(list(_held_out(arm).values()), _problem_count(arm))


def _accuracies_at_start(arm: Arm) -> Accuracies | None:
    rows = [row for run in arm.runs for row in run.stages[0].rows if row["step"] == 0 and "eval/accuracy" in row]
    return Accuracies([row["eval/accuracy"] for row in rows], _problem_count(arm)) if rows else None


def _problem_count(arm: Arm) -> float:
    """How many problems of one set would be as precise. Several sets count equally, whatever their sizes."""
    row = next((row for run in arm.runs for row in run.rows if "eval/problems" in row), {"eval/problems": 1})
    by_set = [count for name, count in row.items() if re.fullmatch(r"eval/.+/problems", name)]
    return len(by_set) * statistics.harmonic_mean(by_set) if by_set else row["eval/problems"]


def _spread(by_seed: Mapping[int, float]) -> float | None:
    return statistics.stdev(by_seed.values()) if len(by_seed) > 1 else None


def _shared_problems(*arms: BySeed) -> list[str]:
    return sorted(set.intersection(*(set(scored.by_problem) for arm in arms for scored in arm.values())))


def _scores(arm: BySeed, problems: Sequence[str]) -> list[list[float]]:
    return [[scored.by_problem[name] for name in problems] for scored in arm.values()]
