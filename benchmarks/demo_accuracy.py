"""Trains the demo with several methods and seeds, and prints a Markdown table.

python benchmarks/demo_accuracy.py --out runs/demo [--methods grpo hint] [--seeds 5]
"""

import argparse
import statistics
from pathlib import Path

import hintrl
from hintrl.configs.methods import presets

MAIN = ("grpo", "reroll", "hint", "sage", "sage_light", "mentor")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="holds the workdirs; finished runs are reused")
    parser.add_argument("--methods", nargs="+", default=[*MAIN, *(name for name in presets() if name not in MAIN)])
    parser.add_argument("--seeds", type=int, help="seeds 0 to SEEDS - 1; by default 5 for the main methods, else 1")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="config overrides")
    arguments = parser.parse_args()
    overrides = dict(pair.split("=", 1) for pair in arguments.set)

    print("| method | median accuracy | by seed | tokens sampled | hinted problems, first and last 25 steps |")
    print("|---|---|---|---|---|")
    for method in arguments.methods:
        runs = [
            hintrl.train(f"demo:{method}", arguments.out / f"{method}-{seed}", {**overrides, "seed": seed})
            for seed in range(arguments.seeds or (5 if method in MAIN else 1))
        ]
        scores = [run.accuracy or 0.0 for run in runs]
        tokens = statistics.median(sum(row["tokens/sampled"] for row in run.metrics) for run in runs)
        first, last = (
            statistics.mean(row["hints/share"] for run in runs for row in run.metrics[span])
            for span in (slice(1, 26), slice(-25, None))
        )
        by_seed = " ".join(f"{score:.2f}" for score in scores)
        print(
            f"| `{method}` | {statistics.median(scores):.2f} | {by_seed} | {tokens:,.0f} | {first:.0%}, {last:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
