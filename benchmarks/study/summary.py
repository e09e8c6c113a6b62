"""Prints the study's tables, or writes them and their figure into the docs.

    python -m benchmarks.study.summary [RESULTS] [--figure FILE] [--write]

RESULTS is OUT/results of `benchmarks.study.run`. The default holds the published runs.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.pages import markdown, write_tables
from benchmarks.study import design
from benchmarks.study.run import START, START_WHEN_TOLD, Result
from hintrl.demo.leaderboard import Table
from hintrl.support.estimates import Estimate, estimate

PUBLISHED = Path(__file__).with_name("results")
PAGE = Path(__file__).parents[2] / "docs/study.md"
COSTS = {
    "tokens sampled": "tokens/sampled",
    "tokens trained": "tokens/trained",
    "seconds": "time/step",
    "problems": "groups/problems",
    "collapsed": "groups/collapsed",
    "rescued": "groups/rescued",
}
Runs = dict[str, list[Result]]  # by arm, a result for each seed


def read_runs(folder: Path) -> Runs:
    """The starting model's two tests count as arms with one seed."""
    files = {arm: sorted(folder.glob(f"{arm}-seed*.json")) for arm in design.SEEDS}
    files |= {name: list(folder.glob(f"{name}.json")) for name in (START, START_WHEN_TOLD)}
    return {arm: [json.loads(file.read_text()) for file in found] for arm, found in files.items() if found}


def solved(results: list[Result], test: str) -> np.ndarray:
    """[seeds, problems], of 0 and 1."""
    return np.array([[int(digit) for digit in result[test]["correct"]] for result in results])


def gain(runs: Runs, arm: str, control: str, test: str) -> Estimate:
    return estimate(solved(runs[arm], test), solved(runs[control], test))


def scores(runs: Runs) -> Table:
    table = [["arm", "test", "by seed", "longer", "writes its steps"]]
    for arm, results in runs.items():
        test = solved(results, "test")
        by_seed = " ".join(f"{100 * accuracy:.0f}" for accuracy in test.mean(1)) if arm in design.SEEDS else ""
        worked = sum(result["test"]["worked"] for result in results) / test.size
        longer = estimate(solved(results, "longer"))
        table.append([arm, _points(estimate(test)), by_seed, _points(longer), f"{100 * worked:.0f}"])
    return table


def gains(runs: Runs) -> Table:
    controls = [arm for arm in design.CONTROLS if arm in runs]
    pairs = [(control, test) for test in design.TESTS for control in controls]
    table = [["arm", *(f"{test}, over `{control}`" for control, test in pairs)]]
    for arm in _trained(runs):
        if arm not in controls:
            table.append([arm, *(_points(gain(runs, arm, control, test), "+") for control, test in pairs)])
    return table


def costs(runs: Runs) -> Table:
    table = [["arm", *COSTS]]
    for arm, results in _trained(runs).items():
        means = [np.mean([result["totals"][name] for result in results]) for name in COSTS.values()]
        table.append([arm, *(f"{mean:,.0f}" for mean in means)])
    return table


def tables(runs: Runs) -> dict[str, str]:
    return {"scores": markdown(scores(runs)), "gains": markdown(gains(runs)), "costs": markdown(costs(runs))}


def draw(runs: Runs, file: Path) -> None:
    """Each arm's reward without hints during training, as a mean over its seeds."""
    from matplotlib.figure import Figure  # in the report extra

    figure = Figure(figsize=(7.2, 3.4), layout="constrained")
    axes = figure.subplots()
    tokens = np.linspace(0, design.SAMPLED_TOKENS, 25)
    for arm, results in _trained(runs).items():
        if arm == "sft":  # it samples nothing
            continue
        curves = [np.interp(tokens, *np.transpose(result["curve"])) for result in results]
        axes.plot(tokens, 100 * np.mean(curves, axis=0), "--" if arm in design.CONTROLS else "-", label=arm)
    axes.set(xlabel="tokens sampled", ylabel="first tries that are correct, %", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(file, dpi=110)


def _trained(runs: Runs) -> Runs:
    return {arm: results for arm, results in runs.items() if arm in design.SEEDS}


def _points(found: Estimate, sign: str = "") -> str:
    return "{} [{}, {}]".format(*(f"{100 * x:{sign}z.0f}" for x in found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", nargs="?", type=Path, default=PUBLISHED)
    parser.add_argument("--figure", type=Path)
    parser.add_argument("--write", action="store_true", help=f"into docs/{PAGE.name}")
    arguments = parser.parse_args()
    runs = read_runs(arguments.results)
    if not runs:
        parser.error(f"{arguments.results} holds no finished run")

    print(*tables(runs).values(), sep="\n\n")
    if arguments.figure:
        draw(runs, arguments.figure)
    if arguments.write:
        write_tables(PAGE, tables(runs))
        draw(runs, PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()
