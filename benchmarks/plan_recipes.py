"""Compiles each recipe for its slice, checks the compiled programs, and prints a Markdown table of memory.

python -m benchmarks.plan_recipes [CASE ...]

It needs the TPU compiler.
"""

import math
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from tabulate import tabulate

import hintrl
from hintrl.assembly.loading import recipes
from hintrl.configs.backbones.sizes import SIZES
from hintrl.parallel.slices import GIB

SMALL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (f"{name}:hint", {}) for name in recipes() if hintrl.load_config(name).tpu},
    "colab, 1.5B with LoRA": ("colab:hint", {"model.path": SMALL, "lora.rank": 16}),
    "qwen3_4b, Qwen3-32B teaching": ("qwen3_4b:mentor", {"teacher.model": "Qwen/Qwen3-32B"}),
}
_MOVE = re.compile(r"= \(?bf16\[([\d,]+)\].*? (all-gather|all-gather-start|copy|copy-start)\(")


def faults_in_programs(folder: Path, layers: int) -> list[str]:
    """Weights are stacked by layer. The pool has five axes, the first of size 1. Both are bfloat16."""
    decode = (folder / "decode.txt").read_text()
    shapes = [
        [*map(int, x.split(","))]
        for x in re.findall(r"= bf16\[([\d,]+)\]\S* parameter\(", decode.partition("\nENTRY")[2])
    ]
    one_matrix = min(size for shape in shapes if shape[0] == layers and (size := math.prod(shape[1:])) > 2**16)
    pool = max(math.prod(shape) for shape in shapes if len(shape) == 5 and shape[0] == 1)
    faults = [] if "splash" in (folder / "update.txt").read_text() else ["the update has no splash kernel"]
    for text, operation in _MOVE.findall(decode):
        size = math.prod(map(int, text.split(",")))
        if size >= one_matrix if "gather" in operation else size == pool:
            faults.append(f"decoding has {operation} of {text}")
    return faults


def main() -> None:
    table = []
    for name in sys.argv[1:] or CASES:
        config = hintrl.load_config(*CASES[name])
        with tempfile.TemporaryDirectory() as folder:
            plan = hintrl.plan(config, hlo=folder)
            layers = SIZES[config.model.path]["num_hidden_layers"]
            faults = faults_in_programs(Path(folder), layers) if plan.fits else [plan.advice]
        mesh = " × ".join(map(str, plan.mesh.values()))
        table.append(
            [name, plan.tpu, mesh, f"{plan.peak / GIB:.1f}", f"{plan.free_share:.0%}", "; ".join(faults) or "none"]
        )
        print(plan, file=sys.stderr)
    print(tabulate(table, ["job", "slice", "fsdp × tensor", "peak GiB", "free", "faults"], "github"))


if __name__ == "__main__":
    main()
