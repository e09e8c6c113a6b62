"""Trains a demo with several methods and seeds, and prints a Markdown table.

python benchmarks/demo_accuracy.py --out runs/demo [--methods grpo hint] [--seeds 5] [--recipe demo_tool]
"""

import argparse
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import hintrl
from hintrl.configs.methods import presets
from hintrl.run.summary import Summary

MAIN = ("grpo", "reroll", "hint", "sage", "sage_light", "mentor")
LEARNT = 0.9
TITLES = (
    "method",
    "accuracy, by seed",
    f"first step at {LEARNT}, by seed",
    "median tokens sampled",
    "problems hinted in the first 25 steps",
    "problems hinted in the last 25",
)


def finished_run(recipe: str, method: str, seed: int, out: Path, overrides: Mapping[str, str]) -> Summary:
    run = hintrl.train(f"{recipe}:{method}", out / f"{method}-{seed}", {**overrides, "seed": seed})
    if run.stopped_by:
        sys.exit(f"{method} was stopped at step {run.step} of seed {seed}. The same command resumes it.")
    return run


def step_learnt(run: Summary) -> str:
    steps = (row["step"] for row in run.metrics if row.get("eval/accuracy", 0) >= LEARNT)
    return str(next(steps, "never"))


def hinted_share(runs: Sequence[Summary], steps: slice) -> str:
    share = statistics.mean(row["hints/share"] for run in runs for row in run.metrics[steps])
    return f"{share:.0%}"


def cells_of(runs: Sequence[Summary]) -> list[str]:
    tokens = statistics.median(run.totals["tokens/sampled"] for run in runs)
    return [
        ", ".join(f"{run.accuracy:.2f}" for run in runs),
        ", ".join(map(step_learnt, runs)),
        f"{tokens:,.0f}",
        hinted_share(runs, slice(1, 26)),
        hinted_share(runs, slice(-25, None)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="holds the workdirs; finished runs are reused")
    parser.add_argument("--recipe", default="demo")
    parser.add_argument("--methods", nargs="+", default=[*MAIN, *(name for name in presets() if name not in MAIN)])
    parser.add_argument("--seeds", type=int, help="seeds 0 to SEEDS - 1; by default 5 for the main methods, else 1")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="config overrides")
    arguments = parser.parse_args()
    overrides = dict(pair.split("=", 1) for pair in arguments.set)

    print(f"| {' | '.join(TITLES)} |")
    print("|---" * len(TITLES) + "|")
    for method in arguments.methods:
        seeds = range(arguments.seeds or (5 if method in MAIN else 1))
        runs = [finished_run(arguments.recipe, method, seed, arguments.out, overrides) for seed in seeds]
        print(f"| `{method}` | {' | '.join(cells_of(runs))} |", flush=True)


if __name__ == "__main__":
    main()
