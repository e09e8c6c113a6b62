"""The summary of each arm, and the table of arms by benchmarks."""

import itertools
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hintrl.reporting.runs import UNTRAINED, Arm, StoredScore
from hintrl.support.estimates import Accuracies, estimate, estimate_reward, over_seeds, unpaired_difference
from hintrl.support.logs import log
from hintrl.workdir.identity import Identity, scoring_differences
from hintrl.workdir.metrics import has_graded_rewards, last_accuracy, last_evaluation, reward_in

STEP = "scored at step"
Table = list[list[str]]  # its header first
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


def summary(arms: Sequence[Arm], held_out: Sequence[Cell], baseline: str) -> Table:
    """The table of each arm's held-out accuracy and cost. It has a column of differences only if there are any."""
    header = ["method", "seeds", "steps", "hint-free accuracy", "range", "tokens sampled", "teacher's tokens", STEP]
    scored_at = {cell.method: str(cell.step) for cell in held_out}
    gains = {cell.method: cell for cell in held_out if cell.difference is not None}
    table = [[*header, f"over {baseline}"] if gains else header]
    for arm in arms:
        steps = min(run.rows[-1]["step"] if run.rows else 0 for run in arm.runs)
        row = [arm.label, str(len(arm.runs)), f"{steps:,}"]
        scored = list(_held_out(arm).values())
        row += [f"{statistics.fmean(scored):.3f}", f"{min(scored):.3f} to {max(scored):.3f}"] if scored else ["", ""]
        for name in ("tokens/sampled", "teacher/tokens"):
            row.append(f"{statistics.fmean(run.totals[name] for run in arm.runs):,.0f}")
        row.append(scored_at.get(arm.label, ""))
        if gains:
            gain = gains.get(arm.label)
            row.append(f"{gain.difference:+.3f} [{gain.low:+.3f}, {gain.high:+.3f}]" if gain else "")
        table.append(row)
    return table


def reward_table(arms: Sequence[Arm], results: Benchmarks) -> Table:
    """The table of mean rewards without hints, with 95% intervals. It is empty unless they say more than accuracies."""
    rows = []
    if any(has_graded_rewards(run.rows) for arm in arms for run in arm.runs):
        for arm in arms:
            last = [row for run in arm.runs if "eval/reward" in (row := last_evaluation(run.rows))]
            if last:
                mean = over_seeds(list(filter(None, map(reward_in, last))))
                rows.append([arm.label, "held out", mean.as_text(), str(_span(int(row["step"]) for row in last))])

    if any(x.rewards and x.rewards != x.by_problem for by_seed in results.values() for x in by_seed.values()):
        for (label, task), by_seed in results.items():
            problems = sorted(set.intersection(*(set(scored.rewards) for scored in by_seed.values())))
            if problems:
                mean = estimate_reward([[scored.rewards[name] for name in problems] for scored in by_seed.values()])
                rows.append([label, task, mean.as_text(), str(_span(scored.step for scored in by_seed.values()))])
    return [["method", "problems", "mean reward", STEP], *rows] if rows else []


def held_out_cells(arms: Sequence[Arm], baseline: str) -> list[Cell]:
    """Training keeps no score for each problem, so the differences are not paired."""
    scored = {arm.label: arm for arm in arms if _held_out(arm)}
    cells = []
    for label, arm in scored.items():
        other = None
        if baseline == UNTRAINED:
            other = _accuracies_at_start(arm)
        elif baseline in scored and label != baseline and _are_comparable(arm, scored[baseline]):
            other = _accuracies(scored[baseline])
        gain, low, high = unpaired_difference(_accuracies(arm), other) if other else (None, None, None)
        by_seed = _held_out(arm)
        mean = statistics.fmean(by_seed.values())
        step = _span(int(last_evaluation(run.rows)["step"]) for run in arm.runs if run.config["seed"] in by_seed)
        scores = mean, gain, low, high, None, None, _spread(by_seed)
        cells.append(Cell(label, "held out", len(by_seed), None, *scores, step, by_seed))
    return cells


def benchmark_cells(arms: Sequence[Arm], results: Benchmarks, baseline: str) -> list[Cell]:
    started_from = {arm.label: arm.runs[0].inputs["model.path"] for arm in arms}
    cells = []
    for (label, task), own in results.items():
        other = results.get((baseline, task), {}) if label != baseline else {}
        if baseline == UNTRAINED and any(x.model not in ("", started_from[label]) for x in other.values()):
            other = {}  # it is another model, and not this one before its training
        problems = _shared_problems(own, other)
        table = _scores(own, problems)
        gain, least, most = estimate(table, _scores(other, problems)) if other else (None, None, None)
        mean, low, high = estimate(table)
        by_seed = dict(zip(own, map(statistics.fmean, table), strict=True)) if label != UNTRAINED else {}
        step = _span(benchmark.step for benchmark in own.values())
        scores = mean, gain, least, most, low, high, _spread(by_seed)
        cells.append(Cell(label, task, len(own), len(problems), *scores, step, by_seed))
    return cells


def benchmark_table(cells: Sequence[Cell]) -> Table:
    def text(cell: Cell) -> str:
        if cell.difference is None or cell.low is None or cell.high is None:
            return f"{100 * cell.accuracy:.1f}"
        return (
            f"{100 * cell.accuracy:.1f} ({100 * cell.difference:+.1f} [{100 * cell.low:+.1f}, {100 * cell.high:+.1f}])"
        )

    models = dict.fromkeys((cell.method, cell.step) for cell in cells)
    tasks = dict.fromkeys(cell.task for cell in cells)
    texts = {(cell.method, cell.step, cell.task): text(cell) for cell in cells}
    rows = [[method, *(texts.get((method, step, task), "") for task in tasks), str(step)] for method, step in models]
    return [["method", *tasks, STEP], *rows] if rows else []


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


def _are_comparable(arm: Arm, baseline: Arm) -> bool:
    """Whether each run of either has a run of the other with the same held-out problems and settings."""
    for one, other in ((arm, baseline), (baseline, arm)):
        for run in one.runs:
            unlike = min((scoring_differences(run.scoring, rival.scoring) for rival in other.runs), key=len)
            if unlike:
                log.warning(
                    "%s is not compared with %s: they were not evaluated alike (%s).",
                    arm.label,
                    baseline.label,
                    unlike[0],
                )
                return False
    return True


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


def _span(steps: Iterable[int | str]) -> int | str:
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
    return sorted(set.intersection(*(set(scored.by_problem) for arm in arms for scored in arm.values())))


def _scores(arm: BySeed, problems: Sequence[str]) -> list[list[float]]:
    return [[scored.by_problem[name] for name in problems] for scored in arm.values()]
