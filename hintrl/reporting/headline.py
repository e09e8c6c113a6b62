"""The sentences that open a report."""

from collections.abc import Iterable, Sequence

from hintrl.reporting.comparisons import AVERAGES, Cell, held_out_cells
from hintrl.reporting.runs import UNTRAINED, Arm, Run
from hintrl.reporting.tables import difference, percent
from hintrl.workdir.metrics import last_evaluation


def result(arms: Sequence[Arm], held_out: Sequence[Cell], benchmarks: Sequence[Cell], baseline: str) -> list[str]:
    """Which method did best on the held-out problems and on the benchmarks, and whether that is more than noise."""
    if len(held_out) == 1:
        sentences = [_best(held_out_cells(arms, UNTRAINED), "held-out problems", UNTRAINED)]
    elif held_out:
        sentences = [_best(held_out, "held-out problems", baseline)]
    else:
        sentences = ["No run has a held-out score."]
    trained = [cell for cell in benchmarks if cell.method != UNTRAINED]
    if trained:
        column = next((cell.task for cell in trained if cell.task in AVERAGES.values()), trained[0].task)
        where = {AVERAGES[None]: "the benchmarks"}.get(column, f"the benchmarks {column}")
        cells = [cell for cell in trained if cell.task == column]
        sentences.append(_best(cells, where if column in AVERAGES.values() else column, baseline))
    return sentences


def setting(arms: Sequence[Arm], task: str = "") -> dict[str, str]:
    """The model, the task and the number of held-out problems. `task` names the data before it was prepared."""
    runs = [run for arm in arms for run in arm.runs]
    counts = (last_evaluation(run.rows).get("eval/problems") for run in runs)
    return {
        "Model": _distinct(run.stages[0].config["model.path"] for run in runs),
        "Task": task or _distinct(name for run in runs for name in _sources(run)),
        "Held-out problems": _distinct(f"{count:,.0f}" for count in counts if count) or "none scored",
    }


def _best(cells: Sequence[Cell], where: str, baseline: str) -> str:
    compared = [cell for cell in cells if difference(cell) or cell.method == baseline]
    if not any(map(difference, compared)):
        scores = " and ".join(f"{cell.method} has {percent(cell.accuracy)}%" for cell in cells[:3])
        unlike = " They were not evaluated alike." if len(cells) > 1 else ""
        return f"Without hints, {scores} on {where}.{unlike}"
    best = max(compared, key=lambda cell: (cell.accuracy, cell.method == baseline))
    if best.method == baseline:
        return f"On {where}, no method does better than {baseline}, which has {percent(best.accuracy)}% without hints."
    level = [cell.method for cell in compared if percent(cell.accuracy) == percent(best.accuracy) and cell is not best]
    tied = f" It ties with {' and '.join(level)}." if level else ""
    noise = (
        ", which may be noise" if best.low is not None and best.high is not None and best.low <= 0 <= best.high else ""
    )
    score = f"{best.method} has {percent(best.accuracy)}% without hints"
    other = "the untrained model" if baseline == UNTRAINED else baseline
    gain = f"{difference(best)} points over {other}{noise}"
    return f"On {where}, {score}: {gain}.{tied}"


def _sources(run: Run) -> list[str]:
    mixed = [value for key, value in run.config.items() if key.startswith("mix.") and key.endswith("data.train")]
    return mixed or [run.config["data.train"] or run.config["task.environment"]]


def _distinct(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(map(str, names)))
