"""Runs presets for two short steps on `cpu` with real data, and prints a Markdown table.

    python benchmarks/real_presets.py --data_root DATA --out runs/real --methods luffy bread
    python benchmarks/real_presets.py --data_root DATA --out runs/real --methods mentor --set teacher.url=URL

`scaf_grpo` gets Scaf-GRPO's sample. The others get GSM8K, with the hints of gsm8k_hints.py.
"""

import argparse
import math
import shutil
import subprocess
import sys
from pathlib import Path

import hintrl

SHORT = {
    "steps": 2,
    "rollout.max_new_tokens": 64,
    "prompt.max_tokens": 256,
    "eval.max_new_tokens": 1,
    "rollout.problems_per_step": 2,
    "rollout.group_size": 4,
    "data.hold_out_cap": 1,
}
COUNTS = "groups/collapsed groups/rescued hints/checked hints/leaked teacher/calls teacher/failures tokens/trained"


def by_parity(completions: list[str]) -> list[int]:
    """So small a model solves almost nothing. With this as reward.function, groups are mixed."""
    return [len(text) % 2 for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_root", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", required=True)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="config overrides")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    hinted, script = arguments.out / "gsm8k.jsonl", Path(__file__).with_name("gsm8k_hints.py")
    subprocess.run(
        [sys.executable, script, arguments.data_root / "gsm8k/train.jsonl", hinted], check=True, stdout=sys.stderr
    )

    header = ["method", *COUNTS.split(), "finite", "largest gradient", "its own metrics, by step"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for method in arguments.methods:
        data = arguments.data_root / "hints_scaf_grpo/sample.parquet" if method == "scaf_grpo" else hinted
        keys = {**SHORT, "data.train": data, **dict(pair.split("=", 1) for pair in arguments.set)}
        rows = hintrl.train(f"cpu:{method}", arguments.out / method, keys).metrics[1:]
        shutil.rmtree(arguments.out / method / "checkpoints")
        counts = " | ".join(str(sum(row.get(name, 0) for row in rows)) for name in COUNTS.split())
        finite = all(math.isfinite(row["loss"]) and not row["optim/skipped_updates"] for row in rows)
        norm = max(row.get("optim/grad_norm", 0) for row in rows)
        own = [{name: round(x, 2) for name, x in row.items() if name.startswith("method/")} for row in rows]
        print(f"| `{method}` | {counts} | {finite} | {norm:.2g} | {own} |", flush=True)


if __name__ == "__main__":
    main()
