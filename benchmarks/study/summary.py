"""Prints the study's tables as Markdown, and draws its figure.

    python -m benchmarks.study.summary [RESULTS] [--figure docs/study.png]

RESULTS is OUT/results of `benchmarks.study.run`. The default holds the published runs.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks.study import design, facts
from benchmarks.study.run import Result
from hintrl.evaluation.statistics import Estimate, estimate

PUBLISHED = Path(__file__).with_name("results")
Finals = dict[str, list[Result]]  # by arm, a result for each seed


def read_finals(folder: Path) -> Finals:
    files = {arm: sorted(folder.glob(f"{arm}-seed*.json")) for arm in design.ARMS}
    return {arm: [json.loads(file.read_text()) for file in found] for arm, found in files.items() if found}


def by_fact(runs: list[Result]) -> np.ndarray:
    """[seeds, facts]. A fact's problems succeed or fail together, so they count as one observation."""
    return np.array([[run["curve"][-1][name] for name in facts.new_elements()] for run in runs])


def points(found: Estimate, sign: str = "") -> str:
    return "{} [{}, {}]".format(*(f"{100 * x:{sign}.0f}" for x in found))


def table(header: str, rows: list[list[str]]) -> str:
    return tabulate(rows, header.split("|"), "github", disable_numparse=True)


def scores(finals: Finals) -> str:
    def gain(arm: str, over: str) -> str:
        comparable = arm != over and over in finals
        return points(estimate(by_fact(finals[arm]), by_fact(finals[over])), "+") if comparable else ""

    rows = [
        [
            f"`{arm}`",
            points(estimate(by_fact(runs))),
            " ".join(f"{100 * x:.0f}" for x in by_fact(runs).mean(1)),
            *(gain(arm, over) for over in ("grpo", "reroll", "hint")),
            f"{100 * np.mean([run['curve'][-1]['known'] for run in runs]):.0f}",
        ]
        for arm, runs in finals.items()
    ]
    return table("arm|new facts|by seed|over `grpo`|over `reroll`|over `hint`|known facts", rows)


def costs(finals: Finals) -> str:
    names = "tokens/sampled tokens/trained teacher/tokens time/step groups/problems groups/collapsed groups/rescued"
    rows = [
        [f"`{arm}`", *(f"{np.mean([run[name] for run in runs]):,.0f}" for name in names.split())]
        for arm, runs in finals.items()
    ]
    return table("arm|tokens sampled|trained|from a teacher|seconds|groups|collapsed|rescued", rows)


def tuning(folder: Path, finals: Finals) -> str:
    def cell(arm: str, rate: float) -> str:
        score = 100 * json.loads((folder / f"{arm}-trial{rate}.json").read_text())["curve"][-1]["eval"]
        return f"**{score:.0f}**" if finals[arm][0]["learning_rate"] == rate else f"{score:.0f}"

    rows = [[str(rate), *(cell(arm, rate) for arm in finals)] for rate in design.LEARNING_RATES]
    return table("|".join(["rate", *(f"`{arm}`" for arm in finals)]), rows)


def draw(finals: Finals, file: Path) -> None:
    from matplotlib.figure import Figure  # in the report extra

    figure = Figure(figsize=(9.6, 3.6), layout="constrained")
    panels = {"New facts, without hints": facts.new_elements(), "Facts that the model knew": ["known"]}
    for axes, (title, names) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for number, (arm, runs) in enumerate(finals.items()):
            curves = [
                [(at["sampled"], 100 * np.mean([at[name] for name in names])) for at in run["curve"]] for run in runs
            ]
            if not (budget := design.ARMS[arm].tokens):  # it samples nothing
                final = np.mean([curve[-1][1] for curve in curves])
                axes.axhline(final, color="black", linestyle=":", linewidth=1, label=f"{arm}, at its end")
                continue
            x = np.linspace(0, budget, 17)
            y = np.array([np.interp(x, tokens, accuracy) for tokens, accuracy in map(np.transpose, curves)])
            main = design.ARMS[arm].seeds > 3
            axes.plot(x, y.mean(0), "-" if main else "--", color=f"C{number}", linewidth=1 + main, label=arm)
            if main:
                axes.fill_between(x, y.min(0), y.max(0), color=f"C{number}", alpha=0.12, linewidth=0)
        axes.set(title=title, xlabel="tokens sampled", ylim=(-2, 102))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("accuracy, %")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=PUBLISHED)
    parser.add_argument("--figure", type=Path)
    arguments = parser.parse_args()
    if not (finals := read_finals(arguments.results)):
        parser.error(f"{arguments.results} holds no finished run")
    print(scores(finals), costs(finals), tuning(arguments.results, finals), sep="\n\n")
    if arguments.figure:
        draw(finals, arguments.figure)


if __name__ == "__main__":
    main()
