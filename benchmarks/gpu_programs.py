"""Compiles recipes for GPUs that are not there. It checks the programs, and prices them by their kernels and bytes.

    python -m benchmarks.gpu_programs [CASE ...]

It needs JAX's CUDA plug-in. Every time is an estimate: a kernel costs its launch, and the longer of its bytes' time and
its FLOPs' time. The L2 cache is left out, and so is whatever a library does inside one call.
"""

import json
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

import hintrl
from benchmarks.hlo import Instruction, Program
from benchmarks.program_faults import faults_in
from hintrl.config import recipes
from hintrl.parallel.slices import GIB, Slice, find_slice
from hintrl.planning import memory, traffic
from hintrl.planning.absent import run_on
from hintrl.planning.compiler import compiled_for
from hintrl.planning.phases import RunShapes, phases
from hintrl.planning.rates import ON_GPU, rates_of
from hintrl.planning.seconds import Timer
from hintrl.support import buckets

KERNEL_FLOPS = 0.71  # the share of the peak that a large matmul reaches
ROW_TOKENS = 1000  # for attention in the update
GEMMA_3_4B = {
    **{"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34},
    **{"sliding_window": 1024, "vocab_size": 262208},
}


class Case(NamedTuple):
    recipe: str
    hardware: str
    keys: dict[str, Any] = {}  # noqa: RUF012
    cached_tokens: int = 700  # of each decoding row


CASES = {
    "gpu": Case("gpu", "h100-1", cached_tokens=370),
    "qwen2_5_7b_h100": Case("qwen2_5_7b_h100", "h100-8", {"rollout.slots": 256}),
    "3B on one card": Case("qwen2_5_3b", "h100-1"),
    "LoRA": Case("qwen2_5_7b", "h100-2", {"lora.rank": 16}),
    "Gemma 3 4B": Case("qwen3_4b", "h100-8", {"model.path": GEMMA_3_4B}),
    "distillation": Case("qwen2_5_3b:distil", "h100-8", {"loss.teacher_model": "Qwen/Qwen2.5-7B"}),
    "rows of 32,768": Case("llama3_2_3b_instruct", "h100-8", {"rollout.max_new_tokens": 32768}),
    "A100": Case("qwen2_5_7b", "a100-8"),
    "32 cards": Case("qwen2_5_7b", "h100-32"),
    "tensor 2": Case("qwen2_5_7b", "h100-8", {"mesh.tensor": 2}),
    **{
        name: Case(name, "h100-1" if name.startswith("colab") else "h100-8")
        for name in recipes()
        if hintrl.load_config(name).tpu.startswith("v")
    },
}


class Cost(NamedTuple):
    kernels: float
    bytes: float
    seconds: float


def cost_of(program: Program, hardware: Slice, trips: int, opaque: Callable[[Instruction], Any]) -> Cost:
    """The sum over its kernels. `opaque` gives an attention kernel's bytes and FLOPs, and None for any other."""
    rates = rates_of(hardware)
    total = Cost(0, 0, 0)
    for kernel, times in program.runs(trips):
        moved, flops = opaque(kernel) or (program.bytes_moved(kernel), program.flops(kernel))
        busy = max(moved / rates.weight_bytes, flops / (KERNEL_FLOPS * rates.peak.flops))
        seconds = ON_GPU.launch_seconds + busy
        total = Cost(total.kernels + times, total.bytes + times * moved, total.seconds + times * seconds)
    return total


def decode_step(run: RunShapes, text: str, hardware: Slice, cached_tokens: int) -> list[str]:
    """A step with every slot full. The minimum is to read the weights, the rows' keys and values, and their states."""
    model = run.sampler.engine.model
    paging = run.sampler.paging
    pool = memory.abstract_pool(model, 1, paging.page_tokens)
    read = paging.slots * buckets.ceil_div(cached_tokens, paging.page_tokens) * memory.bytes_of(pool)

    def fused(kernel: Instruction) -> tuple[float, float] | None:
        return (read + 2 * kernel.bytes, 0) if "mosaic_gpu" in kernel.attributes else None

    steps = run.sampler.engine.rule.chunk
    cost = Cost(*(total / steps for total in cost_of(Program(text), hardware, steps, fused)))
    timer = Timer(model, rates_of(hardware))
    cache = paging.slots * cached_tokens * memory.bytes_of(model.abstract_caches(1, 1))
    minimum = timer.bytes_multiplied + cache + 2 * memory.state_bytes(model, paging.slots)
    kernels = f"{cost.kernels:.0f} ({timer.decode_kernels})"
    # A list of pages is compiled for a full pool, so its bytes are not those of these rows.
    return [kernels, f"{cost.bytes / minimum:.2f}" if "mosaic_gpu" in text else ""]


def update_share(run: RunShapes, text: str, hardware: Slice) -> str:
    """Model FLOPs over the peak, for a full buffer: with communication hidden, and with none of it hidden."""
    model = run.rule.policy.model
    tokens = run.batcher.packer.sizes[-1]
    program = Program(text)
    forward_flops = 2 * tokens * ROW_TOKENS * math.prod(model.spec.heads) / model.layout.shape.tensor

    def cudnn(kernel: Instruction) -> tuple[float, float] | None:
        times = 2.5 if "Backward" in kernel.attributes else 1
        return (program.bytes_moved(kernel), times * forward_flops) if "__cudnn" in kernel.attributes else None

    seconds = cost_of(program, hardware, buckets.ceil_div(tokens, run.rule.policy.logit_chunk), cudnn).seconds
    on_links = traffic.seconds(traffic.of_update_pass(model, tokens), hardware)
    flops = (4 if model.lora else 6) * model.spec.weights_per_token * tokens / model.layout.shape.tensor
    at_peak = flops / hardware.chip.flops
    return f"{at_peak / (seconds + on_links):.0%} to {at_peak / seconds:.0%}"


def measure(name: str, scratch: Path) -> list[str]:
    case = CASES[name]
    keys = dict(case.keys)
    if isinstance(keys.get("model.path"), dict):
        (scratch / "config.json").write_text(json.dumps(keys["model.path"]))
        keys["model.path"] = scratch
    config = hintrl.load_config(case.recipe, keys)
    hardware = find_slice(case.hardware)
    run = run_on(config, hardware)
    programs = compiled_for(config, hardware)
    texts = {phase: program.text for phase, program in programs.items()}
    planned = {phase.name: phase.resident + phase.estimate for phase in phases(run)}
    compiled = {phase.name: phase.resident + programs[phase.name].own_bytes for phase in phases(run)}
    for fault in faults_in(run, texts):
        print(f"{name}: {fault}")

    def beside(ours: float, theirs: float) -> str:
        return f"{theirs / GIB:.1f} ({ours / theirs - 1:+.0%})"

    return [
        name,
        case.hardware,
        beside(max(planned.values()), max(compiled.values())),
        beside(planned["update"], compiled["update"]),
        *decode_step(run, texts["decode"], hardware, case.cached_tokens),
        update_share(run, texts["update"], hardware),
    ]


def main() -> None:
    rows = []
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(name, Path(scratch)))
        print(*rows[-1], sep=" | ", file=sys.stderr)
    memory_titles = ["peak GiB (the plan)", "the update's GiB (the plan)"]
    speed_titles = ["kernels a decode step (the plan)", "its bytes over the minimum", "the update's share of the peak"]
    print(tabulate(rows, ["case", "hardware", *memory_titles, *speed_titles], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
