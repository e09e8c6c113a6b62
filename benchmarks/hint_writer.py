"""Does `hatch` teach its hint writer? Trains the demo with the writer's training on and off, and prints a table.

python -m benchmarks.hint_writer --out runs/writer [--seeds 0 1 2 3 4]
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.demo_accuracy import finished_run
from hintrl.training.summary import Summary


def mean_over_replies(run: Summary, name: str) -> float:
    rows = [row for row in run.metrics if "writer/replies" in row]
    return statistics.fmean([row[name] for row in rows], [row["writer/replies"] for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="holds the workdirs; finished runs are reused")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments = parser.parse_args()

    print("| the writer is | its mean reward, by seed | replies with a usable hint | accuracy, by seed |")
    print("|---|---|---|---|")
    for name, is_trained in (("trained", True), ("not trained", False)):
        folder = arguments.out / name.replace(" ", "_")
        keys = {"method.train_writer": str(is_trained)}
        runs = [finished_run("hatch", seed, folder, keys) for seed in arguments.seeds]
        rewards = ", ".join(f"{mean_over_replies(run, 'writer/reward'):.3f}" for run in runs)
        usable = statistics.fmean(mean_over_replies(run, "method/usable_rate") for run in runs)
        accuracies = ", ".join(f"{run.accuracy:.2f}" for run in runs)
        print(f"| {name} | {rewards} | {usable:.0%} | {accuracies} |", flush=True)


if __name__ == "__main__":
    main()
