"""Trains the README's first command on ten seeds, and prints how each one went.

python benchmarks/demo_accuracy.py --out runs/seeds [--method hint] [--seeds 5]
"""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

import hintrl
from hintrl.demo.leaderboard import LEARNT
from hintrl.training.summary import Summary


def finished_run(method: str, seed: int, out: Path, overrides: Mapping[str, str]) -> Summary:
    run = hintrl.train(f"demo:{method}", out / f"{method}-{seed}", {**overrides, "seed": seed})
    if run.stopped_by:
        sys.exit(f"{method} was stopped at step {run.step} of seed {seed}. The same command resumes it.")
    return run


def step_learnt(run: Summary) -> str:
    steps = (row["step"] for row in run.metrics if row.get("eval/accuracy", 0) >= LEARNT)
    return str(next(steps, "never"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="holds the workdirs; finished runs are reused")
    parser.add_argument("--method", default="hint_joined")
    parser.add_argument("--seeds", type=int, default=10, help="seeds 0 to SEEDS - 1")
    arguments = parser.parse_args()
    for seed in range(arguments.seeds):
        run = finished_run(arguments.method, seed, arguments.out, {})
        print(f"seed {seed}: {run.accuracy:.2f} at the end; first step at {LEARNT}: {step_learnt(run)}", flush=True)


if __name__ == "__main__":
    main()
