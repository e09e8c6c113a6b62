"""Runs hintrl, TRL and Tunix in turn on one workload, and prints Markdown tables. Run nothing beside it.

    python benchmarks/speed/run.py --out runs/speed

It takes about 50 minutes on 2 cores and needs 16 GiB. Each peer is installed into its own environment under --out.
What has been measured there is not measured again.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import workload as w

from hintrl.model.hub import find_folder
from hintrl.model.spec import read_spec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_UP_SECONDS = 60
NEVER_SAMPLED = 16, "<empty_output>"
# (trainer, task, timed steps). Tasks whose ratio is reported are neighbours, since a machine's speed drifts.
TASKS = [
    ("hintrl", "peak", 1),
    ("tunix", "steps", 3),
    ("hintrl", "steps", 5),
    ("hintrl", "tenfold", 1),
    ("trl", "steps", 3),
    ("trl", "bfloat16", 1),
    ("trl", "ragged", 1),
    ("hintrl", "ragged", 2),
    ("tunix", "ragged", 1),
    ("hintrl", "hints", 1),
]
Results = dict[tuple[str, str], list[dict[str, Any]]]


def endless_model(folder: Path) -> Path:
    """The model, with a stop token that it never writes, so that all trainers sample the same number of tokens."""
    if not folder.exists():
        shutil.copytree(find_folder(MODEL), folder, copy_function=shutil.copyfile)
        ids, token = {"eos_token_id": NEVER_SAMPLED[0]}, {"eos_token": NEVER_SAMPLED[1], "pad_token": NEVER_SAMPLED[1]}
        changes: dict[str, Any] = {
            "config": ids,
            "generation_config": ids,
            "tokenizer_config": token,
            "special_tokens_map": token,
        }
        for name, change in changes.items():
            if (file := folder / f"{name}.json").exists():
                file.write_text(json.dumps({**json.loads(file.read_text()), **change}))
    return folder


def python_of(trainer: str, out: Path) -> str:
    if trainer == "hintrl":
        return sys.executable
    if not (folder := out / trainer).exists():
        # Tunix gets our JAX, with whichever accelerator plug-in we have.
        ours = [
            f"{d.name}=={d.version}" for d in metadata.distributions() if d.name.startswith(("jax", "libtpu", "flax"))
        ]
        wanted = ["trl==1.20.*", "torch==2.13.0"] if trainer == "trl" else ["google-tunix==0.1.7", *ours]
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *wanted], check=True, stdout=sys.stderr)
    return str(folder / "bin/python")


def measure(trainer: str, task: str, count: int, out: Path, limit: float | None) -> list[dict[str, Any]]:
    """The rows that the task reported. One that is stopped after `limit` seconds has a row that says so."""
    if not (file := out / f"{trainer}-{task}.json").exists():
        print(f"{trainer}: {task}", file=sys.stderr, flush=True)
        script = Path(__file__).with_name("ours.py" if trainer == "hintrl" else f"peer_{trainer}.py")
        command = [python_of(trainer, out), str(script), str(endless_model(out / "model")), task, str(count)]
        log, environment = file.with_suffix(".log"), {**os.environ, "HF_HUB_OFFLINE": "1"}
        try:
            with log.open("w") as stream:
                subprocess.run(command, stdout=stream, stderr=stream, env=environment, timeout=limit, check=True)
            rows = [json.loads(line[7:]) for line in log.read_text().splitlines() if line.startswith("RESULT ")]
        except subprocess.TimeoutExpired:
            rows = [{"kind": "stopped", "seconds": limit}]
        except subprocess.CalledProcessError as error:
            print(f"It failed with status {error.returncode}, and is left out. See {log}.", file=sys.stderr)
            return []
        file.write_text(json.dumps(rows))
    return json.loads(file.read_text())


def bfloat16_limit(results: Results) -> float:
    """A CPU without bfloat16 instructions would take ten times as long as in float32."""
    return START_UP_SECONDS + max((row["seconds"] for row in results["trl", "steps"]), default=0)


def print_tables(results: Results, weights: int) -> None:
    def values(trainer: str, task: str, kind: str, name: str = "seconds") -> list[float]:
        return [row[name] for row in results[trainer, task] if row["kind"] == kind] or [float("nan")]

    def median(*which: str) -> float:
        return statistics.median(values(*which))

    def spread(*which: str) -> str:
        found = values(*which)
        return f"{median(*which):.1f}" + (f" ({min(found):.1f} to {max(found):.1f})" if len(found) > 1 else "")

    def row(title: str, cells: list[str], costs: list[float]) -> None:
        best_peer = min((cost for cost in costs[1:] if cost == cost), default=float("nan"))
        print(f"| {title} | {' | '.join(cells)} | {best_peer / costs[0]:.2f} |")

    trainers, peak = ("hintrl", "tunix", "trl"), median("hintrl", "peak", "peak", "flops")
    print("| | hintrl | Tunix | TRL | the better peer over hintrl |\n|---|---|---|---|---|")
    for kind in ("dense", "sparse"):
        row(
            f"{kind} step, s",
            [spread(t, "steps", kind) for t in trainers],
            [median(t, "steps", kind) for t in trainers],
        )
    ragged = [median(trainer, "ragged", "ragged") for trainer in trainers]
    row("ragged sampling, tokens a second", [f"{sum(w.ragged_lengths()) / seconds:.0f}" for seconds in ragged], ragged)
    memory = [
        max(values(t, "steps", "dense", "device_gib")) or max(values(t, "steps", "dense", "host_gib")) for t in trainers
    ]
    row("peak memory, GiB", [f"{size:.1f}" for size in memory], memory)
    # Each prompt once and each response token: 2 FLOPs a weight to sample, and 6 to train.
    needed = 8 * weights * w.PROMPTS * (w.PROMPT_TOKENS + w.GROUP * w.NEW_TOKENS)
    shares = " | ".join(f"{needed / median(trainer, 'steps', 'dense') / peak:.0%}" for trainer in trainers)
    print(f"| share of the {peak / 1e9:.0f} GFLOP/s peak, dense | {shares} | |\n")

    dense = median("hintrl", "steps", "dense")
    if any(row["kind"] == "stopped" for row in results["trl", "bfloat16"]):
        print(f"TRL in bfloat16 was stopped after {spread('trl', 'bfloat16', 'stopped')} s, within its first step.")
    else:
        print(f"TRL's dense step in bfloat16: {spread('trl', 'bfloat16', 'dense')} s.")
    print(f"hintrl's dense step: {spread('hintrl', 'steps', 'dense', 'sample')} s sampling,", end=" ")
    print(f"{spread('hintrl', 'steps', 'dense', 'update')} s updating.")
    print(f"Decode slots live in ragged sampling: {median('hintrl', 'ragged', 'ragged', 'live'):.0%}.")
    print(f"Ten times the problems: {median('hintrl', 'tenfold', 'tenfold') / dense:.1f} times the time.")
    for method in ("hint", "sage"):
        tokens, seconds = (
            median("hintrl", "hints", method, x) / median("hintrl", "hints", "grpo", x) for x in ("tokens", "seconds")
        )
        print(f"{method}, a quarter collapsed: {tokens:.2f} times grpo's tokens, {seconds:.2f} times its time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=1, help="multiplies the number of timed steps")
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    results: Results = {}
    for trainer, task, count in TASKS:
        limit = bfloat16_limit(results) * arguments.repeats if task == "bfloat16" else None
        results[trainer, task] = measure(trainer, task, count * arguments.repeats, out, limit)
    print_tables(results, read_spec(json.loads((out / "model/config.json").read_text())).weights_per_token)


if __name__ == "__main__":
    main()
