"""The plan's estimate of memory against XLA's own analysis, with the slice's programs compiled for simulated CPUs.

python -m benchmarks.plan_memory [RECIPE ...]

XLA is told to order its work for the least memory, and the model is in float32, since a CPU widens bfloat16 weights.
Where the TPU compiler is installed, `benchmarks.plan_recipes` gives its figures instead.
"""

import os
import sys
from dataclasses import replace

import jax
from tabulate import tabulate

import hintrl
from hintrl.config import with_overrides
from hintrl.parallel.slices import GIB, find_slice
from hintrl.planning.absent import absent_run, run_on
from hintrl.planning.meshes import devices_here
from hintrl.planning.phases import compile_phase, phases


def compare(name: str) -> list[list[str]]:
    config = hintrl.load_config(f"{name}:hint", {"model.dtype": "float32"})
    tpu = find_slice(config.tpu)
    planned = run_on(config, tpu)
    layout = planned.rule.policy.model.layout
    same = {
        "optim.buffer_tokens": planned.batcher.packer.buffer_tokens,
        "mesh.tensor": layout.shape.tensor,
        "mesh.decode_tensor": layout.for_decoding().shape.tensor,
    }
    run = absent_run(with_overrides(config, same), devices_here(jax.devices()[: tpu.chips]), tpu.chip.memory)
    run.sampler.paging = replace(planned.sampler.paging)
    sizes = {
        ours.name: (ours.resident + ours.estimate, theirs.resident + compile_phase(theirs).own_bytes)
        for ours, theirs in zip(phases(planned), phases(run), strict=True)
    }
    sizes["peak"] = max(a for a, _ in sizes.values()), max(b for _, b in sizes.values())
    return [[name, phase, f"{a / GIB:.2f}", f"{b / GIB:.2f}", f"{a / b - 1:+.0%}"] for phase, (a, b) in sizes.items()]


if __name__ == "__main__":
    os.environ["XLA_FLAGS"] = "--xla_cpu_enable_concurrency_optimized_scheduler=false"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 32)
    rows = [row for name in sys.argv[1:] or ["qwen2_5_3b"] for row in compare(name)]
    print(tabulate(rows, ["recipe", "phase", "estimate, GiB", "XLA on a CPU", "difference"], "github"))
