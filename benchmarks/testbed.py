"""Runs what the testbed's published table still lacks, or writes that table and its figure into the docs.

    python -m benchmarks.testbed run --out runs/testbed [--tasks ...] [--variants ...]
    python -m benchmarks.testbed write

Each run is added to hintrl/demo/published.jsonl as it ends. Delete lines there to have them run again.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from benchmarks.pages import markdown, write_tables
from hintrl.commands.testbed import plan_runs, train_run
from hintrl.demo.leaderboard import PUBLISHED, Leaderboard, Table, published, result_of
from hintrl.demo.testbed import ABLATIONS, FADING, ON_HARDER_TASKS, TASKS, VARIANTS, TinyRun
from hintrl.support import storage

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/testbed.md"
DRAWN = ("hint_distil", "hint_joined", "hint", "sage", "mentor", "mfc", "hint_sd")
DRAWN_IN_GREY = ("reroll", "grpo")
TITLES = {
    "demo": "Facts",
    "demo_tool": "A tool",
    "demo_chain": "A procedure,\nweak hints",
    "demo_chain_strong": "A procedure,\nstrong hints",
    "demo_habit": "Wrong habits",
    "demo_long_habit": "Six habits",
    "demo_quest": "Five turns",
}


def all_runs(names: Sequence[str] = tuple(VARIANTS)) -> list[TinyRun]:
    return [run for name in names for run in plan_runs([name], (), range(VARIANTS[name].seeds)) if run.is_published]


def train_all(names: Sequence[str], tasks: Sequence[str], out: str) -> None:
    for run in all_runs(names):
        done = {(result.variant, result.task, result.seed) for result in published()}
        if run.task.name not in tasks or (run.variant.name, run.task.name, run.seed) in done:
            continue
        summary = train_run(run, storage.locate(out), {})
        if summary.stopped_by:
            sys.exit("Stopped. The same command resumes.")
        result = result_of(run, summary)
        with (ROOT / "hintrl/demo" / PUBLISHED).open("a") as file:
            file.write(result.as_line())
        print(result, flush=True)


def ablations(leaderboard: Leaderboard) -> Table:
    table = [["method", "task", "accuracy", "thousands of tokens to 90%", "mean gate"]]
    for method in ("hint", "mentor"):
        varied = [ablation for ablation in ABLATIONS if ablation.method == method]
        for task in varied[0].tasks:
            for name in [method, *(ablation.name for ablation in varied)]:
                gates = [result.gate for result in leaderboard.of(name, task) if result.gate is not None]
                gate = f"{fmean(gates):.2f}" if gates else ""
                table.append([name, task, leaderboard.accuracy_of(name, task), leaderboard.speed_of(name, task), gate])
    return table


def harder_tasks(leaderboard: Leaderboard) -> Table:
    """Every method that is published on them, with its gain over the control."""
    tasks = [task.name for task in TASKS.values() if task.is_harder]
    accuracies, gains = (table(ON_HARDER_TASKS, tasks)[1:] for table in (leaderboard.accuracy, leaderboard.gains))
    rows = [["method", *(title for task in tasks for title in (task, "over `reroll`"))]]
    for (name, _, *scores), (_, _, *over) in zip(accuracies, gains, strict=True):
        rows.append([name, *(cell for pair in zip(scores, over, strict=True) for cell in pair)])
    return rows


def learns_anything(leaderboard: Leaderboard, name: str) -> bool:
    by_task = (leaderboard.of(name, task) for task in TASKS)
    return any(fmean(result.accuracy for result in results) >= 0.1 for results in by_task if results)


def tables() -> dict[str, str]:
    leaderboard = Leaderboard(published())
    names = [name for name in VARIANTS if VARIANTS[name] not in ABLATIONS]
    easier = [task.name for task in TASKS.values() if not task.is_harder]
    shown = [name for name in names if name in FADING or learns_anything(leaderboard, name)]
    return {
        "accuracy": markdown(leaderboard.accuracy(shown, easier)),
        "harder": markdown(harder_tasks(leaderboard)),
        "ablations": markdown(ablations(leaderboard)),
    }


def draw(file: Path) -> None:
    """A panel for each task, with a bar for each method's mean and a dot for each seed."""
    from matplotlib.figure import Figure  # in the report extra

    leaderboard = Leaderboard(published())
    names = [*DRAWN, *DRAWN_IN_GREY]
    figure = Figure(figsize=(11.2, 3.3), layout="constrained")
    for axes, task in zip(figure.subplots(1, len(TASKS), sharey=True), TASKS.values(), strict=True):
        for place, name in enumerate(names):
            scores = [100 * result.accuracy for result in leaderboard.standing_for(name, task)]
            if not scores:
                axes.text(4, place, "no run", va="center", color="#9aa4b2", fontsize="x-small")
                continue
            axes.barh(place, fmean(scores), 0.65, color="#0072b2" if name in DRAWN else "#9aa4b2")
            axes.plot(scores, [place] * len(scores), ".", color="black", markersize=4, clip_on=False)
        axes.set(title=TITLES[task.name], xlim=(0, 100), xticks=(0, 50, 100))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_yticks(range(len(names)), names, family="monospace")
    figure.axes[0].invert_yaxis()
    figure.supxlabel("accuracy without hints, in %, at equal sampled tokens; a dot is a seed", fontsize="medium")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    running = commands.add_parser("run")
    running.add_argument("--out", required=True, help="holds the workdirs")
    running.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS, metavar="NAME")
    running.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS, help="to share out among processes")
    commands.add_parser("write")
    arguments = parser.parse_args()
    if arguments.command == "run":
        train_all(arguments.variants, arguments.tasks, arguments.out)
    else:
        write_tables(PAGE, tables())
        draw(PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()
