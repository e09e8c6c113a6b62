"""The step at which the demo first reaches a hint-free accuracy of 0.9, for each seed.

python benchmarks/demo_steps.py --out runs/steps --method hint --look_ahead 1 [--seeds 0 1 2 3 4]
"""

import argparse
import signal
from pathlib import Path

import hintrl

WANTED = 0.9


def stop_when_reached(row: dict[str, float]) -> None:
    if row.get("eval/accuracy", 0) >= WANTED:
        signal.raise_signal(signal.SIGTERM)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder, for the workdirs")
    parser.add_argument("--method", default="hint")
    parser.add_argument("--look_ahead", type=int, default=0)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        name, keys = f"{arguments.method}-{arguments.look_ahead}-{seed}", {"rollout.look_ahead": arguments.look_ahead}
        run = hintrl.train(
            f"demo:{arguments.method}",
            arguments.out / name,
            {**keys, "seed": seed, "eval.every_steps": 10},
            stop_when_reached,
        )
        stale = [row["policy/staleness"] for row in run.metrics if "policy/staleness" in row] or [0]
        reached = f"{run.accuracy:.2f} at step {run.step}, {run.totals['tokens/sampled']:,} tokens"
        print(f"{name}: {reached}; staleness {sum(stale) / len(stale):.2f}", flush=True)


if __name__ == "__main__":
    main()
