"""Do hints teach a real model? Tunes, trains and evaluates four methods at equal sampled tokens.

    python benchmarks/study/run.py --out runs/study [--workers 2] [--tokens N]

It prints Markdown tables, and writes OUT/report.html. The same command resumes.
"""

import argparse
import csv
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import facts

import hintrl

METHODS, SEEDS = ("hint", "sage", "reroll", "grpo"), (0, 1, 2)
LEARNING_RATES, TUNING_SEED, TUNING_TOKENS = (3e-4, 1e-3), 100, 5_333
TOKENS = 12_000
SHARED = {
    "steps": 10_000,  # the token budget ends a run
    "lora.rank": 16,
    "prompt.system": "Be brief.",
    "prompt.instruction": "Answer in one short sentence.",
    "prompt.max_tokens": 64,
    "rollout.max_new_tokens": 20,
    "rollout.chunk_tokens": 4,
    "eval.every_steps": 0,
    "checkpoint.keep_best": False,
    "transcripts.every_steps": 2,
}


def config_for(out: Path, method: str, **keys: Any) -> Any:
    data = {"data.train": str(out / "train.jsonl"), "data.eval": str(out / "validation.jsonl")}
    stored = {"method.stored": True} if method == "sage" else {}
    return hintrl.load_config(f"cpu:{method}", {**SHARED, **data, **stored, **keys})


def train(out: Path, workdir: Path, method: str, seed: int, learning_rate: float, tokens: int) -> Any:
    keys = {"seed": seed, "optim.learning_rate": learning_rate, "max_sampled_tokens": tokens}
    summary = hintrl.train(config_for(out, method, **keys), workdir)
    if summary.stopped_by:
        raise SystemExit("Stopped. The same command resumes.")
    return summary


def tune(out: Path, method: str, learning_rate: float, tokens: int) -> float:
    workdir = out / "tuning" / f"{method}-{learning_rate}"
    return train(out, workdir, method, TUNING_SEED, learning_rate, tokens).accuracy


def test(out: Path, model: str, into: Path) -> float:
    return hintrl.evaluate(model, [out / "test.jsonl"], into, config=config_for(out, "grpo")).tasks["test"]["accuracy"]


def train_and_test(out: Path, method: str, seed: int, learning_rate: float, tokens: int) -> dict[str, float]:
    workdir = out / "runs" / f"{method}-seed{seed}"
    rows = train(out, workdir, method, seed, learning_rate, tokens).metrics
    totals = ("tokens/sampled", "groups/trained", "groups/collapsed", "groups/rescued", "hints/leaked")
    figures = {name: sum(row.get(name, 0) for row in rows) for name in totals}
    return {**figures, "steps": rows[-1]["step"], "accuracy": test(out, str(workdir), workdir / "eval")}


def keep_to_cores(shares: Any) -> None:
    """Before JAX starts, which then sizes its thread pool to them."""
    os.sched_setaffinity(0, shares.get())


def open_pool(workers: int) -> ProcessPoolExecutor:
    context, cores = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))
    shares = context.SimpleQueue()
    for worker in range(workers):
        shares.put(cores[worker::workers])
    return ProcessPoolExecutor(workers, context, keep_to_cores, (shares,))


def print_table(header: str, rows: list[list[str]]) -> None:
    print(f"| {header} |\n" + "|---" * len(rows[0]) + "|")
    print("".join(f"| {' | '.join(row)} |\n" for row in rows), flush=True)


def print_results(results: dict[str, list[dict[str, float]]]) -> None:
    rows = []
    for method, runs in results.items():
        scores = [100 * run["accuracy"] for run in runs]
        means = {name: statistics.fmean(run[name] for run in runs) for name in runs[0]}
        counts = ("tokens/sampled", "steps", "groups/trained", "groups/collapsed", "groups/rescued", "hints/leaked")
        accuracy = f"{statistics.fmean(scores):.1f} ± {statistics.stdev(scores):.1f}"
        cells = [f"`{method}`", accuracy, ", ".join(f"{score:.1f}" for score in scores)]
        rows.append([*cells, *(f"{means[name]:,.0f}" for name in counts)])
    header = "method | accuracy | by seed | tokens sampled | steps | groups trained | collapsed | rescued | leaks"
    print_table(header, rows)


def print_differences(out: Path) -> None:
    """The report with `grpo` as its baseline is written last, and stays."""
    columns = {}
    for baseline in ("untrained", "reroll", "grpo"):
        hintrl.report(out / "runs", out / "report.html", baseline)
        for cell in csv.DictReader((out / "report.csv").read_text().splitlines()):
            points = [100 * float(cell[name]) for name in ("difference", "low", "high") if cell[name]]
            columns[cell["method"], baseline] = "{:+.1f} [{:+.1f}, {:+.1f}]".format(*points) if points else ""
    rows = [[f"`{m}`", *(columns[m, baseline] for baseline in ("untrained", "grpo", "reroll"))] for m in METHODS]
    print_table("method | over the untrained model | over `grpo` | over `reroll`", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=TOKENS, help="sampled in each run")
    parser.add_argument("--tuning_tokens", type=int, default=TUNING_TOKENS, help="and in each trial")
    parser.add_argument("--workers", type=int, default=1, help="runs at once, each on its share of the CPU's cores")
    arguments = parser.parse_args()
    out, tokens = arguments.out.absolute(), arguments.tokens
    if not 0 < arguments.workers <= len(os.sched_getaffinity(0)):
        parser.error("--workers must lie between 1 and the number of cores")
    out.mkdir(parents=True, exist_ok=True)
    for split, rows in facts.problems().items():
        (out / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    with open_pool(arguments.workers) as pool:
        trials = {
            (m, rate): pool.submit(tune, out, m, rate, arguments.tuning_tokens)
            for m in METHODS
            for rate in LEARNING_RATES
        }
        untrained = pool.submit(test, out, config_for(out, "grpo").model.path, out / "runs/untrained")
        scores = {trial: future.result() for trial, future in trials.items()}
        best = {m: max(LEARNING_RATES, key=lambda rate: scores[m, rate]) for m in METHODS}  # a tie goes to the lower
        cells = [[f"`{m}`", *(f"{100 * scores[m, rate]:.1f}" for rate in LEARNING_RATES)] for m in METHODS]
        print_table("validation accuracy at | " + " | ".join(map(str, LEARNING_RATES)), cells)
        runs = {
            (m, seed): pool.submit(train_and_test, out, m, seed, best[m], tokens) for seed in SEEDS for m in METHODS
        }
        print_results({m: [runs[m, seed].result() for seed in SEEDS] for m in METHODS})
        print(f"The untrained model: {100 * untrained.result():.1f}.\n")
    print_differences(out)


if __name__ == "__main__":
    main()
