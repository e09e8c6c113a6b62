"""Plans each recipe for its hardware, checks the compiled programs, and prints a Markdown table.

python -m benchmarks.plan_recipes [CASE ...]

Without the TPU compiler, the figures are estimates, and the programs are not checked.
"""

import importlib.util
import math
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from tabulate import tabulate

import hintrl
from hintrl.config import recipes
from hintrl.parallel.slices import GIB, find_slice
from hintrl.planning.duration import as_text
from hintrl.planning.self_check import copies_array

SMALL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (f"{name}:hint", {}) for name in recipes() if hintrl.load_config(name).tpu},
    "colab, 1.5B with LoRA": ("colab:hint", {"model.path": SMALL, "lora.rank": 16}),
    "qwen3_4b, Qwen3-32B teaching": ("qwen3_4b:mentor", {"teacher.model": "Qwen/Qwen3-32B"}),
}
_PARAMETER = re.compile(r"%?(params|caches)\S* = bf16\[([\d,]+)\]\S* parameter\(")
_GATHER = re.compile(r"= \(?bf16\[([\d,]+)\].*? all-gather(?:-start)?\(")


def faults_in_programs(folder: Path) -> list[str]:
    """What would slow a compiled run: no splash, or a decoding that gathers a matrix or copies a pool."""
    faults = [] if "splash" in (folder / "update.txt").read_text() else ["the update has no splash kernel"]
    decode = (folder / "decode.txt").read_text()
    parameters = [(name, _size(shape)) for name, shape in _PARAMETER.findall(decode.partition("\nENTRY")[2])]
    if not parameters:
        return [*faults, "not compiled"]
    smallest_matrix = min(size for name, size in parameters if name == "params" and size > 2**16)
    faults += [f"decoding gathers {shape}" for shape in _GATHER.findall(decode) if _size(shape) >= smallest_matrix]
    if copies_array(decode, max(size for name, size in parameters if name == "caches")):
        faults.append("decoding copies a pool")
    return faults


def _size(shape: str) -> int:
    return math.prod(map(int, shape.split(",")))


def main() -> None:
    table = []
    for name in sys.argv[1:] or CASES:
        config = hintrl.load_config(*CASES[name])
        compiles = find_slice(config.tpu).chip.platform == "tpu" and importlib.util.find_spec("libtpu")
        with tempfile.TemporaryDirectory() as folder:
            plan = hintrl.plan(config, hlo=folder if compiles else "")
            for fault in faults_in_programs(Path(folder)) if compiles and plan.fits else []:
                print(f"{name}: {fault}")
        print(plan, file=sys.stderr)
        if not plan.duration:
            print(f"{name} does not fit. {plan.advice}")
            continue
        meshes = [" × ".join(map(str, mesh.values())) for mesh in (plan.mesh, plan.decode_mesh)]
        seconds, hours = (as_text(ends) for ends in (plan.duration.step_seconds, plan.duration.hours))
        table.append(
            [f"`{name}`", plan.hardware, *meshes, f"{plan.peak / GIB:.1f}", seconds, plan.duration.steps, hours]
        )
    titles = ["update's mesh", "decoding's mesh", "peak GiB a chip", "seconds a step", "steps", "hours"]
    print(tabulate(table, ["recipe", "hardware", *titles], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
