"""The plan's time on this CPU, beside real runs of SmolLM2-135M on GSM8K. It takes about a quarter of an hour.

python -m benchmarks.plan_cpu DATA/gsm8k/train.jsonl --out runs/plan_cpu [--runs NAME ...]

Each run is planned with `--like` itself. Its first step is left out, and so is any compiling in the later ones.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import jax
from tabulate import tabulate

import hintrl

BY_PARITY = "benchmarks/plan_cpu.py:by_parity"  # a made-up reward, under which groups are mixed
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "grpo": ("cpu:grpo", {"reward.function": BY_PARITY}),
    "hint": ("cpu:hint", {"rollout.max_new_tokens": 96}),
    "hint_distil": ("cpu:hint_distil", {"rollout.max_new_tokens": 64, "rollout.group_size": 4}),
}
KEYS = {"steps": 5, "data.eval_limit": 1, "checkpoint.keep_best": False}


def by_parity(completions: list[str]) -> list[int]:
    return [len(text) % 2 for text in completions]


def hinted_rows(source: str, out: Path) -> Path:
    """Each problem's hint is the first line of its solution."""
    problems = hintrl.read_data(source)[:200]
    rows = [{"question": p.question, "answer": p.answer, "abstract_hint": p.solution.split("\n")[0]} for p in problems]
    out.mkdir(parents=True, exist_ok=True)
    (out / "hinted.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return out / "hinted.jsonl"


def steady_seconds(config: Any, workdir: Path) -> float:
    """The mean step after the first, without compiling. It is stored, so that the plan can be made again."""
    stored = workdir / "steady.json"
    if not stored.exists():
        compiling: list[float] = []
        steps: list[float] = []

        def note_compiling(event: str, duration_secs: float, **_: Any) -> None:
            if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
                compiling.append(duration_secs)

        def note_step(row: dict[str, float]) -> None:
            if row["step"] > 1:
                steps.append(row["time/step"] - sum(compiling))
            compiling.clear()

        jax.monitoring.register_event_duration_secs_listener(note_compiling)
        hintrl.train(config, workdir, on_step=note_step)
        stored.write_text(json.dumps(steps))
    return statistics.fmean(json.loads(stored.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--runs", nargs="+", default=list(RUNS), choices=list(RUNS))
    arguments = parser.parse_args()
    data = hinted_rows(arguments.gsm8k, arguments.out)
    table = []
    for name in arguments.runs:
        recipe, keys = RUNS[name]
        config = hintrl.load_config(recipe, {**KEYS, **keys, "data.train": data})
        measured = steady_seconds(config, arguments.out / name)
        duration = hintrl.plan(config, "cpu", like=arguments.out / name).duration
        assert duration
        planned = (duration.sampling + duration.update).total
        table.append([f"`{name}`", measured, planned, f"{planned / measured - 1:+.0%}"])
    print(tabulate(table, ["run", "measured step, s", "planned step, s", "difference"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
