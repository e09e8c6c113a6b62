"""Compiles each recipe for its slice, checks the compiled programs, and prints Markdown tables of memory and cost.

python -m benchmarks.plan_recipes [CASE ...]
"""

import math
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import hintrl
from benchmarks.tpu_cycles import estimated_cycles
from hintrl.config.loading import recipes
from hintrl.configs.backbones.sizes import SIZES
from hintrl.model.attention import block_size
from hintrl.sampling.sampler import SPARE_PLACES
from hintrl.slices import GIB

SMALL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (f"{name}:hint", {}) for name in recipes() if hintrl.load_config(name).tpu},
    "colab, 1.5B with LoRA": ("colab:hint", {"model.path": SMALL, "lora.rank": 16}),
    "qwen3_4b, Qwen3-32B teaching": ("qwen3_4b:mentor", {"teacher.model": "Qwen/Qwen3-32B"}),
}
_MOVE = re.compile(r"= \(?bf16\[([\d,]+)\].*? (all-gather|all-gather-start|copy|copy-start)\(")


def faults_in_programs(folder: Path, layers: int) -> list[str]:
    """Weights and the cache are bfloat16 and stacked by layer. Only the cache has 64 or more in its fourth axis."""
    decode = (folder / "decode.txt").read_text()
    parameters = re.findall(r"= \w+\[([\d,]+)\]\S* parameter\(", decode.partition("\nENTRY")[2])
    stacked = [shape for text in parameters if (shape := [*map(int, text.split(","))])[0] == layers and len(shape) > 2]
    one_matrix = min(size for shape in stacked if (size := math.prod(shape[1:])) > 2**16)
    faults = [] if "splash" in (folder / "update.txt").read_text() else ["the update has no splash kernel"]
    for text, operation in _MOVE.findall(decode):
        shape = [*map(int, text.split(","))]
        if "gather" in operation and math.prod(shape) >= one_matrix and not _is_queries(shape, decode):
            faults.append(f"decoding gathers {text}")
        if "copy" in operation and shape in stacked and len(shape) == 5 and shape[3] >= 64 and shape[4] <= 256:
            faults.append(f"decoding copies {text}")
    return faults


def _is_queries(shape: list[int], decode: str) -> bool:
    """Queries and their results do cross chips, on the way to their prompt. They have a row for each slot or seat."""
    slots = int(re.findall(r"pred\[(\d+)\]\S* parameter\(", decode.partition("\nENTRY")[2])[0])
    return shape[0] in (slots, SPARE_PLACES * slots) and 1 in shape[1:3]


def cost_cells(folder: Path, config: Any, fsdp: int) -> list[str]:
    """At the longest lengths, but for decoding, where the cache is half full."""
    rollout, optim = config.rollout, config.optim
    blocks = math.ceil(rollout.max_new_tokens / 2 / block_size(rollout.max_new_tokens))
    prefill, update = (estimated_cycles((folder / f"{name}.txt").read_text()) for name in ("prefill", "update"))
    decode = estimated_cycles((folder / "decode.txt").read_text(), blocks) / rollout.chunk_tokens
    trained = fsdp * optim.buffer_tokens
    work = ((prefill, fsdp * rollout.prefill_batch), (decode, fsdp * rollout.slots), (update, trained))
    return [f"{cycles / 1e6:,.1f} for {count}" for cycles, count in work]


def main() -> None:
    costs = []
    print("| job | slice | fsdp × tensor | tokens | peak GiB | free | fullest in | faults |\n" + "|---" * 8 + "|")
    for name in sys.argv[1:] or CASES:
        recipe, overrides = CASES[name]
        config = hintrl.load_config(recipe, overrides)
        with tempfile.TemporaryDirectory() as folder:
            plan = hintrl.plan(config, hlo=folder)
            layers = SIZES[config.model.path]["num_hidden_layers"]
            faults = faults_in_programs(Path(folder), layers) if plan.fits else [plan.advice]
            if plan.fits and plan.mesh["fsdp"] * plan.mesh["tensor"] > 1:
                costs.append([name, plan.tpu, *cost_cells(Path(folder), config, plan.mesh["fsdp"])])
        fullest = max(plan.phases, key=lambda phase: phase["resident"] + (phase["program"] or 0))["name"]
        cells = [name, plan.tpu, " × ".join(map(str, plan.mesh.values()))]
        cells += [f"{config.prompt.max_tokens:,} + {config.rollout.max_new_tokens:,}", f"{plan.peak / GIB:.1f}"]
        print(
            f"| {' | '.join(cells)} | {plan.free_share:.0%} | {fullest} | {'; '.join(faults) or 'none'} |", flush=True
        )
        print(plan, file=sys.stderr)
    print("\n| millions of cycles | slice | prefill, for prompts | one token, for rows | update pass, for tokens |")
    print("|---" * 5 + "|\n" + "".join(f"| {' | '.join(row)} |\n" for row in costs))


if __name__ == "__main__":
    main()
