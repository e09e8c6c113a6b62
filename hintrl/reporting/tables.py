"""A report's tables. Every accuracy in them is a percentage."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from hintrl.reporting import costs
from hintrl.reporting.comparisons import AVERAGES, Benchmarks, Cell, span_of, why_unlike
from hintrl.reporting.runs import UNTRAINED, Arm, config_differences
from hintrl.support import storage
from hintrl.support.estimates import ONE_SEED, estimate_reward, over_seeds
from hintrl.workdir.files import Workdir
from hintrl.workdir.metrics import has_graded_rewards, last_accuracy, last_evaluation, reward_in

STEP = "scored at step"
INTERVAL = "A difference is in points, with its 95% interval over problems and seeds."
Rows = list[list[str]]  # the header first; none at all if there is nothing to show


@dataclass(frozen=True)
class Table:
    title: str
    note: str  # explains its terms
    rows: Rows = field(default_factory=list)
    tab: str = "Result"  # of the page


def percent(share: float) -> str:
    return f"{100 * share:.1f}"


def difference(cell: Cell | None) -> str:
    """A cell's difference from the baseline with its interval, or "" if it has none."""
    if cell is None or cell.difference is None or cell.low is None or cell.high is None:
        return ""
    mark = ONE_SEED if cell.is_of_one_seed else ""
    return f"{100 * cell.difference:+z.1f} [{100 * cell.low:+z.1f}, {100 * cell.high:+z.1f}]{mark}"


def summary(arms: Sequence[Arm], held_out: Sequence[Cell], baseline: str, given_target: float = 0.0) -> Table:
    """The table of each arm's held-out accuracy and cost. A column that would be empty is left out."""
    cells = {cell.method: cell for cell in held_out}
    cost = costs.cost_of(arms)
    reference = next((arm for arm in arms if arm.label == baseline), arms[0])
    target, reached = costs.costs_to_reach([arm for arm in arms if not why_unlike(arm, reference)], cost, given_target)

    def described(arm: Arm) -> dict[str, str]:
        def spent(metric: str) -> float:
            return statistics.fmean(run.spent(metric) for run in arm.runs)

        cell = cells.get(arm.label)
        scores = sorted(cell.by_seed.values()) if cell else []
        steps = span_of(int(run.rows[-1]["step"]) if run.rows else 0 for run in arm.runs)
        return {
            "method": arm.label,
            "seeds": str(len(arm.runs)),
            "accuracy (%)": percent(cell.accuracy) if cell else "",
            "seeds' range": f"{percent(scores[0])} to {percent(scores[-1])}" if len(scores) > 1 else "",
            f"over {baseline}": difference(cell),
            f"{cost.name} to reach {target:.0%}": cost.as_text(reached[arm.label]) if arm.label in reached else "",
            "FLOPs in all": cost.as_text(spent(cost.metric)) if cost is costs.FLOPS else "",
            "tokens sampled": f"{spent('tokens/sampled'):,.0f}",
            "teacher's tokens": f"{spent('teacher/tokens'):,.0f}" if spent("teacher/tokens") else "",
            "steps": str(steps),
            STEP: str(cell.step) if cell and cell.step != steps else "",
        }

    rows = list(map(described, arms))
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    note = "Accuracy is that of each run's latest evaluation, on held-out problems and without hints, as a mean over "
    note += f"seeds. {INTERVAL} Runs that were not evaluated alike have none."
    if reached and not given_target:
        note += f" {target:.0%} is the highest accuracy that every method that learnt has reached."
    return Table("Held-out accuracy and cost", note, [header, *([row[name] for name in header] for row in rows)])


def by_task(cells: Sequence[Cell], text: Callable[[Cell], str]) -> Rows:
    """A row for each method, and a column for each task."""
    tasks = _tasks_of(cells)
    texts = {(cell.method, cell.task): text(cell) for cell in cells}
    methods = dict.fromkeys(cell.method for cell in cells if texts[cell.method, cell.task])
    rows = [[method, *(texts.get((method, task), "") for task in tasks)] for method in methods]
    return [["method", *tasks], *rows] if rows else []


def benchmarks(cells: Sequence[Cell], baseline: str, published: Mapping[str, Mapping[str, float]]) -> Table:
    """The table of a paper. Only its averages have their differences, or else its tasks."""
    tasks = _tasks_of(cells)
    compared = [task for task in tasks if task in AVERAGES.values()] or tasks
    compared = [task for task in compared if any(cell.task == task and difference(cell) for cell in cells)]
    header = ["method"]
    for task in tasks:
        header += [task, f"over {baseline}"] if task in compared else [task]

    def row_of(label: str, scores: Mapping[str, str], gains: Mapping[str, str], step: int | str) -> list[str]:
        row = [label]
        for task in tasks:
            row += [scores.get(task, ""), gains.get(task, "")] if task in compared else [scores.get(task, "")]
        return [*row, str(step)]

    rows = []
    for method, step in dict.fromkeys((cell.method, cell.step) for cell in cells):
        own = {cell.task: cell for cell in cells if (cell.method, cell.step) == (method, step)}
        scores = {task: percent(cell.accuracy) for task, cell in own.items()}
        rows.append(row_of(method, scores, {task: difference(cell) for task, cell in own.items()}, step))
    for label, figures in published.items():
        if figures.keys() & set(tasks):
            rows.append(row_of(f"published: {label}", {task: f"{x:.1f}" for task, x in figures.items()}, {}, ""))

    note = f"Percent correct without hints, as a mean over seeds. {INTERVAL}"
    if set(tasks) & set(AVERAGES.values()):
        note += " Each benchmark counts once in an average."
    if AVERAGES["in"] in tasks:
        note += " Those in distribution are like the training data."
    if any(" #" in task for task in tasks):
        note += " An evaluation with other problems or settings has a column of its own, marked with #."
    return Table("Benchmarks", note, [[*header, STEP], *rows] if rows else [])


def differences(cells: Sequence[Cell], baseline: str) -> Table:
    """The differences on each benchmark, where the table of benchmarks has only those of the averages."""
    has_averages = any(cell.task in AVERAGES.values() for cell in cells)
    rows = by_task([cell for cell in cells if cell.task not in AVERAGES.values()], difference) if has_averages else []
    return Table(f"Differences from {baseline}", INTERVAL, rows, "Benchmarks")


def rewards(arms: Sequence[Arm], results: Benchmarks) -> Table:
    """The table of mean rewards without hints, with 95% intervals. It is empty unless they say more than accuracies."""
    rows = []
    if any(has_graded_rewards(run.rows) for arm in arms for run in arm.runs):
        for arm in arms:
            last = [row for run in arm.runs if "eval/reward" in (row := last_evaluation(run.rows))]
            if last:
                mean = over_seeds(list(filter(None, map(reward_in, last)))).as_text() + ONE_SEED * (len(last) == 1)
                rows.append([arm.label, "held out", mean, str(span_of(int(row["step"]) for row in last))])

    if any(x.rewards and x.rewards != x.by_problem for by_seed in results.values() for x in by_seed.values()):
        for (label, task), by_seed in results.items():
            problems = sorted(set.intersection(*(set(scored.rewards) for scored in by_seed.values())))
            if problems:
                table = [[scored.rewards[name] for name in problems] for scored in by_seed.values()]
                mean = estimate_reward(table).as_text() + ONE_SEED * (len(table) == 1 and label != UNTRAINED)
                rows.append([label, task, mean, str(span_of(scored.step for scored in by_seed.values()))])
    note = "The mean reward without hints, with its 95% interval over problems and seeds. "
    note += "Methods with different rewards are on different scales."
    return Table("Rewards", note, [["method", "problems", "mean reward", STEP], *rows] if rows else [])


def learning_rates(folder: storage.Path, trials: Mapping[str, str]) -> Table:
    """The validation accuracy of each trial of an experiment. `trials` gives the arm of each workdir."""
    found: dict[str, dict[float, str]] = {}
    for name, arm in trials.items():
        workdir = Workdir(folder / name)
        accuracy = last_accuracy(workdir.read_metrics())
        if accuracy is not None:
            found.setdefault(arm, {})[workdir.read_record()["config"]["optim.learning_rate"]] = percent(accuracy)
    rates = sorted({rate for by_rate in found.values() for rate in by_rate})
    rows = [[arm, *(by_rate.get(rate, "") for rate in rates)] for arm, by_rate in found.items()]
    note = "Held-out accuracy in percent, after a shorter trial on a seed of its own. Each method takes its best rate. "
    note += "The benchmarks have no say."
    return Table("Learning rates", note, [["method", *(f"{x:g}" for x in rates)], *rows] if rows else [], "Settings")


def settings(arms: Sequence[Arm]) -> Table:
    rows = config_differences(arms)
    header = ["key", *(arm.label for arm in arms)]
    return Table("How the configs differ", "Every other key is equal.", [header, *rows] if rows else [], "Settings")


def _tasks_of(cells: Sequence[Cell]) -> list[str]:
    return sorted(dict.fromkeys(cell.task for cell in cells), key=lambda task: task in AVERAGES.values())
