"""The benchmarks in detail: by tries, by level, on the problems that were never solved, and read leniently."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hintrl.reporting import tables
from hintrl.reporting.charts import COLOURS, GREY, Chart, colour_of, over_seeds
from hintrl.reporting.comparisons import AVERAGES, Benchmarks, Cell, benchmark_cells
from hintrl.reporting.runs import UNTRAINED, Arm, StoredScore
from hintrl.reporting.tables import Table

TAB = "Benchmarks"
Parts = list[Table | Chart]


def breakdowns(arms: Sequence[Arm], results: Benchmarks, baseline: str) -> Parts:
    labels = [arm.label for arm in arms]
    parts: Parts = []
    for task in dict.fromkeys(task for _, task in results):
        note = "The chance that k tries hold a correct one. Training may raise pass@1 and lower pass@k."
        chart = Chart(f"pass@k on {task}", note, TAB, "k", "pass@k (%)", [], is_log_x=True)
        parts += _across(chart, results, task, labels, lambda scored: scored.pass_at)
        note = "The levels are the benchmark's own."
        chart = Chart(f"Accuracy by level on {task}", note, TAB, "level", "accuracy (%)", [], "bars")
        parts += _across(chart, results, task, labels, lambda scored: scored.by_level)
    return [*parts, *_never_solved(arms, results, baseline), *_lenient(arms, results, baseline)]


def _across(
    chart: Chart,
    results: Benchmarks,
    task: str,
    labels: Sequence[str],
    shares_in: Callable[[StoredScore], Mapping[Any, float]],
) -> Parts:
    """The chart with a series for each arm, unless the scores have fewer than two points."""
    series = []
    for (label, its_task), by_seed in results.items():
        seeds = list(map(shares_in, by_seed.values()))
        x = sorted(set.intersection(*map(set, seeds)), key=int)
        if its_task == task and len(x) > 1:
            series.append(over_seeds(label, colour_of(label, labels), x, [[100 * y[at] for at in x] for y in seeds]))
    return [replace(chart, series=series)] if series else []


def _never_solved(arms: Sequence[Arm], results: Benchmarks, baseline: str) -> Parts:
    """The scores on the problems that the untrained model failed in every try."""
    started_from = {arm.label: arm.runs[0].initial_model for arm in arms}
    narrowed: Benchmarks = {}
    for (label, task), by_seed in results.items():
        initial = results.get((UNTRAINED, task), {}).get(0)
        if label == UNTRAINED or not initial or initial.model not in ("", started_from[label]):
            continue
        unsolved = [name for name, share in initial.by_problem.items() if not share]
        if unsolved:
            narrowed[label, task] = {
                seed: scored._replace(by_problem={name: scored.by_problem[name] for name in unsolved})
                for seed, scored in by_seed.items()
            }
    cells = benchmark_cells(arms, narrowed, baseline)
    if not cells:
        return []

    title = "Problems that the initial model never solved"
    note = "Percent correct on those that it failed in every try. Luck alone solves some of them in fresh tries, "
    note += f"so compare the methods with each other. In brackets are their number, and the gain over {baseline}."
    counted = [cell._replace(task=f"{cell.task} ({cell.problems:,})") for cell in cells]
    rows = tables.by_task(counted, _with_gain)
    labels = [arm.label for arm in arms]
    series = []
    for label in dict.fromkeys(cell.method for cell in cells):
        own = [cell for cell in cells if cell.method == label and cell.task not in AVERAGES.values()]
        own = [cell for cell in own if cell.by_seed.keys() == own[0].by_seed.keys()]
        y = [[100 * cell.by_seed[seed] for cell in own] for seed in own[0].by_seed]
        series.append(over_seeds(label, colour_of(label, labels), [cell.task for cell in own], y))
    chart = Chart(title, "It failed these in every try.", TAB, "", "accuracy (%)", series, "bars")
    return [chart, Table(title, note, rows, TAB)]


def _lenient(arms: Sequence[Arm], results: Benchmarks, baseline: str) -> Parts:
    """Each arm's gain as it is graded, and the gain that is left if an answer need not be marked."""
    lacking = {task for (_, task), by_seed in results.items() if not all(x.lenient for x in by_seed.values())}
    strict = {key: by_seed for key, by_seed in results.items() if key[1] not in lacking}
    lenient = {
        key: {seed: scored._replace(by_problem=scored.lenient) for seed, scored in by_seed.items()}
        for key, by_seed in strict.items()
    }
    reference = UNTRAINED if any(label == UNTRAINED for label, _ in strict) else baseline
    graded, left = ([x for x in benchmark_cells(arms, y, reference) if tables.difference(x)] for y in (strict, lenient))
    if not left:
        return []

    title = "The gain under a lenient extraction"
    note = f"Points over {reference}, if a response that marks no answer or is cut off may end on the right one. "
    note += "What vanishes was only the answer's format. Code, a judge and your own rewards have no such score."
    shown = {cell.task for cell in left if cell.task in AVERAGES.values()} or {cell.task for cell in left}
    rows = [["method", "problems", "gain as graded", "lenient gain", "lenient accuracy (%)"]]
    for was, now in zip(graded, left, strict=True):
        if now.task in shown:
            gains = map(tables.difference, (was, now))
            rows.append([now.method, now.task, *gains, tables.percent(now.accuracy)])

    methods = list(dict.fromkeys(cell.method for cell in left))
    series = [
        replace(over_seeds(name, colour, methods, [[_mean_gain(cells, method) for method in methods]]), arm="")
        for name, colour, cells in (("as graded", GREY, graded), ("lenient", COLOURS[0], left))
    ]
    chart = Chart(title, "The mean over the benchmarks.", TAB, "", f"points over {reference}", series, "bars")
    return [chart, Table(title, note, rows, TAB)]


def _with_gain(cell: Cell) -> str:
    gain = tables.difference(cell)
    return f"{tables.percent(cell.accuracy)} ({gain})" if gain else tables.percent(cell.accuracy)


def _mean_gain(cells: Sequence[Cell], method: str) -> float:
    own = [cell for cell in cells if cell.method == method and cell.task not in AVERAGES.values()]
    return 100 * statistics.fmean(cell.difference or 0 for cell in own)
