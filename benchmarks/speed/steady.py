"""On the demo: compilations and memory over a long run, and the time to the first step of a second start."""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jax
import psutil

import hintrl

STEPS = 600


def long_run(workdir: Path) -> None:
    """Under `sage`, collapse goes from every group to none, and hints are written at other lengths."""
    memory: list[float] = []
    compiled = Counter[int]()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.update([len(memory)] if event.endswith("backend_compile_duration") else [])
    )
    hintrl.train("demo:sage", workdir, {"steps": STEPS}, lambda _: memory.append(psutil.Process().memory_info().rss))
    print(f"Compilations by step: {dict(compiled)}")
    print("MiB by step:", {step: round(memory[step] / 2**20) for step in range(100, STEPS + 1, 100)})


def seconds_to_first_step(workdir: Path) -> float:
    started, metrics = time.perf_counter(), workdir / "metrics.jsonl"
    command = [
        sys.executable,
        "-m",
        "hintrl",
        "train",
        "--config=demo:hint",
        "--config.steps=5",
        f"--workdir={workdir}",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        while run.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 1):
            time.sleep(0.02)
        seconds = time.perf_counter() - started
    assert run.returncode == 0
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _, second = (seconds_to_first_step(Path(scratch, name)) for name in ("first", "second"))
        print(f"The second start finished its first step after {second:.1f} s.")
        long_run(Path(scratch, "long"))
