"""Runs hintrl, TRL and Tunix in turn on one workload, and prints Markdown tables. Run nothing beside it.

    python benchmarks/speed/run.py --out runs/speed

It takes about an hour on 2 cores and needs 16 GiB. Each peer is installed into its own environment under --out.
What has been measured there is not measured again.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from hintrl.model.hub import find_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINERS = ("hintrl", "trl", "tunix")
START_UP_SECONDS = 60
# hintrl has glibc keep freed memory by itself. The peers get that this way, and huge pages too.
KEEP_FREED = ":".join(
    f"glibc.malloc.{x}" for x in ("hugetlb=1", "mmap_max=0", "arena_max=1", f"trim_threshold={2**40}")
)
NEVER_SAMPLED = 16, "<empty_output>"


class Task(NamedTuple):
    trainer: str
    kind: str
    steps: int
    setting: str = "float32"


# Tasks whose ratio is reported are neighbours, since a machine's speed drifts.
TASKS = [
    Task("hintrl", "peak", 1),
    Task("tunix", "dense", 2),
    Task("hintrl", "dense", 2, "auto"),
    Task("trl", "dense", 1),
    Task("trl", "dense", 1, "bf16"),
    Task("trl", "real", 1),
    Task("trl", "real", 1, "float32+continuous"),
    Task("hintrl", "real", 3, "float32"),
    Task("trl", "real", 2, "bf16"),
    Task("hintrl", "real", 3, "auto"),
    Task("trl", "real", 2, "bf16+continuous"),
    Task("tunix", "real", 1),
    Task("hintrl", "decode", 5, "auto"),
    Task("hintrl", "sparse", 1, "auto"),
    Task("hintrl", "raggedness", 2, "auto"),
    Task("hintrl", "caps", 3, "auto"),
    Task("hintrl", "hints", 1, "auto"),
]
Results = dict[Task, list[dict[str, Any]]]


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


def measure(task: Task, out: Path, patience: float | None) -> list[dict[str, Any]]:
    """The rows that the task reported. It is stopped if its first step takes over `patience` seconds."""
    if (file := out / f"{task.trainer}-{task.kind}-{task.setting}.json").exists():
        return json.loads(file.read_text())
    print(*task, file=sys.stderr, flush=True)
    script = Path(__file__).with_name("ours.py" if task.trainer == "hintrl" else f"peer_{task.trainer}.py")
    command = [python_of(task.trainer, out), *map(str, (script, endless_model(out / "model"), *task[1:]))]
    log = file.with_suffix(".log")
    empty_cache = tempfile.mkdtemp(prefix="cache-", dir=out)
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HINTRL_CACHE": empty_cache, "LAUNCHED_AT": str(time.time())}
    if task.trainer != "hintrl":
        environment["GLIBC_TUNABLES"] = KEEP_FREED

    def reported() -> list[dict[str, Any]]:
        return [json.loads(line[7:]) for line in log.read_text().splitlines() if line.startswith("RESULT ")]

    with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream, env=environment) as run:
        with suppress(subprocess.TimeoutExpired):
            run.wait(patience)
        if stopped := run.poll() is None and not reported():
            run.kill()
    if run.returncode and not stopped:
        print(f"It failed with status {run.returncode}, and is left out. See {log}.", file=sys.stderr)
        return []
    file.write_text(json.dumps([{"kind": "stopped", "seconds": patience}] if stopped else reported()))
    return json.loads(file.read_text())


def measure_all(tasks: list[Task], out: Path) -> Results:
    """On a CPU without bfloat16 instructions, that setting is many times slower. It is dropped once it has lost."""
    results: Results = {}
    for task in tasks:
        patience = None
        if "bf16" in task.setting:
            if any(row["kind"] == "stopped" for rows in results.values() for row in rows):
                continue
            before = [rows for other, rows in results.items() if other[:2] == task[:2] and other.setting == "float32"]
            patience = START_UP_SECONDS + max((row["seconds"] for rows in before for row in rows), default=3600)
        results[task] = measure(task, out, patience)
    return results


def values(results: Results, trainer: str, kind: str, name: str = "seconds") -> list[float]:
    """What the trainer reported at its best setting. It is empty where that was not measured."""
    settings = [[r for r in rows if r["kind"] == kind] for task, rows in results.items() if task.trainer == trainer]
    measured = [rows for rows in settings if rows]
    best = min(measured, key=lambda rows: statistics.median(row.get("seconds", 0) for row in rows), default=[])
    return [row[name] for row in best]


def print_comparison(results: Results) -> None:
    """Each trainer's steady step at each of its settings, beside hintrl's best."""
    table = []
    for task, rows in results.items():
        steady = [row for row in rows if row["kind"] == task.kind]
        ours = values(results, "hintrl", task.kind)
        if rows and rows[0]["kind"] == "stopped":
            print(f"{task.trainer} with {task.setting} was stopped after {rows[0]['seconds']:.0f} s.")
        elif steady and task.kind in ("real", "dense"):
            seconds = statistics.median(row["seconds"] for row in steady)
            ratio = seconds / statistics.median(ours) if ours else None
            memory = steady[-1].get("device_gib") or steady[-1]["host_gib"]
            table.append([task.kind, task.trainer, task.setting, seconds, ratio, memory, rows[0]["since_launch"]])
    titles = ["step", "trainer", "setting", "seconds", "times hintrl's", "peak GiB", "launch to the first step's end"]
    print(tabulate(table, titles, "github", floatfmt=".1f"))


def print_ours(results: Results) -> None:
    def median(kind: str, name: str = "seconds") -> float:
        return statistics.median(values(results, "hintrl", kind, name))

    measured = {task.kind for task, rows in results.items() if task.trainer == "hintrl" and rows}
    if "peak" in measured:
        print(f"XLA's best float32 product runs at {median('peak', 'flops') / 1e9:.0f} GFLOP/s.")
    for kind in sorted(measured & {"real", "dense", "sparse"}):
        print(
            f"hintrl's {kind} step: {median(kind, 'sample'):.1f} s sampling, {median(kind, 'update'):.1f} s updating."
        )
    if "decode" in measured:
        ratio = median("decode") / median("decode", "products")
        print(f"A decode step of 32 rows takes {1000 * median('decode'):.0f} ms, {ratio:.2f} times its products alone.")
    if "raggedness" in measured:
        print(f"An update takes {median('ragged'):.1f} s on ragged lengths, and {median('even'):.1f} s on even.")
    if "caps" in measured:
        print(f"Short responses take {median('cap 64'):.1f} s under a cap of 64, {median('cap 4096'):.1f} under 4,096.")
    if "hints" in measured:
        for method in ("hint", "sage"):
            tokens = median(method, "tokens") / median("grpo", "tokens")
            seconds = median(method) / median("grpo")
            print(f"{method}, a quarter collapsed: {tokens:.2f} times grpo's tokens, {seconds:.2f} times its time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=1, help="multiplies the number of timed steps")
    parser.add_argument("--trainers", nargs="+", default=TRAINERS)
    parser.add_argument("--kinds", nargs="+", default=[task.kind for task in TASKS], help="such as real and decode")
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    wanted = [task for task in TASKS if task.trainer in arguments.trainers and task.kind in arguments.kinds]
    tasks = [task._replace(steps=task.steps * arguments.repeats) for task in wanted]
    results = measure_all(tasks, out)
    print_comparison(results)
    print_ours(results)


if __name__ == "__main__":
    main()
