"""Prints the study's tables, or writes them and their figure into the docs.

    python -m benchmarks.study.summary [TASK=EXPERIMENT ...] [--write]

Each EXPERIMENT is the --out of `hintrl experiment everyday:TASK`, and is shown in place of that task's published runs.
With --write, its runs join the published ones, and replace those of the same arm and seed.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np

from benchmarks.pages import markdown, points, write_tables
from benchmarks.study import results
from benchmarks.study.results import PUBLISHED, Result
from hintrl.configs.experiments.everyday import TARGET
from hintrl.demo.leaderboard import Table
from hintrl.reporting import costs
from hintrl.reporting.charts import colour_of
from hintrl.reporting.runs import UNTRAINED
from hintrl.support.estimates import estimate, pass_at_k

PAGE = Path(__file__).parents[2] / "docs/study.md"
SCREEN = PUBLISHED / "screen.jsonl"
CONTROLS = ("grpo", "reroll")
Arms = dict[str, list[Result]]  # by arm, a result for each seed


def by_arm(found: list[Result]) -> Arms:
    """The best on the test comes first."""
    arms = {result.arm: [other for other in found if other.arm == result.arm] for result in found}
    return dict(sorted(arms.items(), key=lambda item: -passed(item[1], "test").mean()))


def published() -> dict[str, Arms]:
    return {file.stem: by_arm(results.read(file)) for file in sorted(PUBLISHED.glob("*.jsonl")) if file != SCREEN}


def passed(seeds: list[Result], test: str, k: int = 1) -> np.ndarray:
    """pass@k, as [seeds, problems]."""
    repeats = seeds[0].repeats
    by_count = np.array([pass_at_k(repeats, correct, k) for correct in range(repeats + 1)])
    return np.array([by_count[result.counts(test)] for result in seeds])


def mean_curve(seeds: list[Result]) -> tuple[np.ndarray, np.ndarray]:
    flops, accuracies = costs.on_common_axis([np.array(result.curve) for result in seeds])
    return flops, accuracies.mean(0)


def scores(arms: Arms) -> Table:
    k = arms[UNTRAINED][0].repeats
    table = [["arm", "pass@1", "by seed", f"pass@{k}", "lenient", "longer: pass@1", f"pass@{k}"]]
    for arm, seeds in arms.items():
        test = passed(seeds, "test")
        by_seed = " ".join(map(_percent, test.mean(1))) if arm != UNTRAINED else ""
        lenient = statistics.fmean(result.lenient["test"] for result in seeds)
        row = [arm, points(estimate(test)), by_seed, _percent(passed(seeds, "test", k).mean()), _percent(lenient)]
        longer = [points(estimate(passed(seeds, "longer"))), _percent(passed(seeds, "longer", k).mean())]
        table.append([*row, *longer])
    return table


def gains(arms: Arms) -> Table:
    """Each arm's gain in pass@1 over the controls, and what it cost."""
    controls = [control for control in CONTROLS if control in arms]
    header = [f"over `{control}`" for control in controls]
    table = [["arm", *header, f"FLOPs to reach {TARGET:.0%}", "FLOPs in all", "groups", "collapsed", "rescued"]]
    for arm, seeds in _trained(arms).items():
        over = {control: estimate(passed(seeds, "test"), passed(arms[control], "test")) for control in controls}
        differences = ["" if control == arm else points(gain, "+") for control, gain in over.items()]
        total = {name: statistics.fmean(result.totals[name] for result in seeds) for name in results.TOTALS}
        spent = [costs.first_crossing(*mean_curve(seeds), TARGET), total["flops/total"]]
        groups = [f"{total[f'groups/{name}']:.0f}" for name in ("problems", "collapsed", "rescued")]
        table.append([arm, *differences, *map(costs.FLOPS.as_text, spent), *groups])
    return table


def screen() -> Table:
    """A row for each task and size. A model's columns are its collapsed groups, and how many each help rescued."""
    cells = [json.loads(line) for line in SCREEN.read_text().splitlines()]
    models = sorted({cell["model"] for cell in cells})
    helps = [kind.replace("_", " ") for kind in cells[0]["rescued"]]
    header = ["task", "size", "best guess, %"]
    for model in models:
        header += [f"{model}: collapsed", *helps]
    rows: dict[tuple[str, int], list[str]] = {}
    for cell in sorted(cells, key=lambda cell: cell["model"]):
        start = [cell["task"], str(cell["size"]), _percent(cell["best_guess"])]
        row = rows.setdefault((cell["task"], cell["size"]), start)
        row += [f"**{cell['collapsed']}**", *map(str, cell["rescued"].values())]
    return [header, *rows.values()]


def tables(tasks: dict[str, Arms]) -> dict[str, str]:
    made = {"screen": markdown(screen())}
    for task, arms in tasks.items():
        made[f"{task}_scores"] = markdown(scores(arms))
        made[f"{task}_gains"] = markdown(gains(arms))
    return made


def draw(tasks: dict[str, Arms], file: Path) -> None:
    """A panel for each task, with each arm's held-out accuracy as a mean over its seeds."""
    from matplotlib.figure import Figure  # in the report extra

    figure = Figure(figsize=(2 + 4 * len(tasks), 3.4), layout="constrained")
    panels = figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
    names = list(dict.fromkeys(arm for arms in tasks.values() for arm in _trained(arms)))
    lines = {}
    for axes, (task, arms) in zip(panels, tasks.items(), strict=True):
        for arm, seeds in _trained(arms).items():
            flops, accuracy = mean_curve(seeds)
            style = "--" if arm in CONTROLS else "-"
            (lines[arm],) = axes.plot(flops / 1e12, 100 * accuracy, style, color=colour_of(arm, names))
        axes.set(title=task, xlabel="TFLOPs", ylim=(0, 100))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("held-out accuracy without hints, %")
    figure.legend(lines.values(), lines.keys(), loc="outside right center", frameon=False)
    figure.savefig(file, dpi=110)


def _trained(arms: Arms) -> Arms:
    return {arm: seeds for arm, seeds in arms.items() if arm != UNTRAINED}


def _percent(share: float) -> str:
    return f"{100 * share:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiments", nargs="*", metavar="TASK=EXPERIMENT")
    parser.add_argument("--write", action="store_true", help=f"publish them, and rewrite docs/{PAGE.name}")
    arguments = parser.parse_args()
    tasks = published()
    for entry in arguments.experiments:
        task, _, folder = entry.partition("=")
        if not folder:
            parser.error(f"write {entry} as TASK=EXPERIMENT")
        found = results.collect(Path(folder))
        tasks[task] = by_arm(results.merge_into(PUBLISHED / f"{task}.jsonl", found) if arguments.write else found)

    for name, table in tables(tasks).items():
        print(f"{name}\n\n{table}\n")
    if arguments.write:
        write_tables(PAGE, tables(tasks))
        draw(tasks, PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()
