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
    "qwen3_30b_a3b_h100": Case("qwen3_30b_a3b_h100", "h100-8"),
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
        if hintrl.load_config(name).tpu.startswith("v") and name != "qwen3_30b_a3b"  # it needs more cards
    },
}


class Cost(NamedTuple):
    kernels: float
    bytes: float
    seconds: float


class Measured(NamedTuple):
    """One case, by the compiler's programs. Each `planned` figure is the plan's own, without the compiler."""

    faults: list[str]
    peak: float
    planned_peak: float
    kernels: float  # of a decode step
    planned_kernels: int
    bytes_over_minimum: float | None
    update_shares: tuple[float, float]
    flops_over_needed: float  # of the update's matmuls

    def cells(self) -> list[str]:
        return [
            f"{self.peak / GIB:.1f} ({self.planned_peak / self.peak - 1:+.0%})",
            f"{self.kernels:.0f} ({self.planned_kernels})",
            f"{self.bytes_over_minimum:.2f}" if self.bytes_over_minimum else "",
            "{:.0%} to {:.0%}".format(*self.update_shares),
            f"{self.flops_over_needed:.2f}",
        ]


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


def decode_step(run: RunShapes, text: str, hardware: Slice, cached_tokens: int) -> tuple[float, float | None]:
    """The kernels of a step with every slot full, and its bytes over the minimum.

    The minimum is to read the weights and the rows' keys and values, and to read and write their recurrent states.
    """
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
    # A list of pages is compiled for a full pool, so its bytes are not those of these rows.
    return cost.kernels, cost.bytes / minimum if "mosaic_gpu" in text else None


def update_shares(run: RunShapes, text: str, hardware: Slice) -> tuple[float, float]:
    """Model FLOPs over the peak, for a full buffer: if no communication overlaps the kernels, and if all does."""
    model = run.rule.policy.model
    tokens = run.batcher.packer.sizes[-1]
    program = Program(text)
    forward_flops = 2 * tokens * ROW_TOKENS * math.prod(model.spec.heads) / model.layout.shape.tensor

    def cudnn(kernel: Instruction) -> tuple[float, float] | None:
        times = 2.5 if "Backward" in kernel.attributes else 1
        return (program.bytes_moved(kernel), times * forward_flops) if "__cudnn" in kernel.attributes else None

    seconds = cost_of(program, hardware, buckets.ceil_div(tokens, run.rule.policy.logit_chunk), cudnn).seconds
    on_links = traffic.seconds(traffic.of_update_pass(model, tokens), hardware)
    at_peak = needed_flops(run) / hardware.chip.flops
    return at_peak / (seconds + on_links), at_peak / seconds


def needed_flops(run: RunShapes) -> float:
    """The model FLOPs of a full buffer on one device. Of a token's experts, only those that it chooses count."""
    model = run.rule.policy.model
    tokens = run.batcher.packer.sizes[-1]
    return (4 if model.lora else 6) * model.spec.weights_per_token * tokens / model.layout.shape.tensor


def compiled_flops(run: RunShapes, text: str) -> float:
    """The FLOPs of the update's matmuls, without attention."""
    program = Program(text)
    chunks = buckets.ceil_div(run.batcher.packer.sizes[-1], run.rule.policy.logit_chunk)
    return sum(times * program.flops(kernel) for kernel, times in program.runs(chunks))


def measure(name: str, scratch: Path) -> Measured:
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
    kernels, bytes_over_minimum = decode_step(run, texts["decode"], hardware, case.cached_tokens)
    return Measured(
        faults=faults_in(run, texts),
        peak=max(phase.resident + programs[phase.name].own_bytes for phase in phases(run)),
        planned_peak=max(phase.resident + phase.estimate for phase in phases(run)),
        kernels=kernels,
        planned_kernels=Timer(run.sampler.engine.model, rates_of(hardware)).decode_kernels,
        bytes_over_minimum=bytes_over_minimum,
        update_shares=update_shares(run, texts["update"], hardware),
        flops_over_needed=compiled_flops(run, texts["update"]) / needed_flops(run),
    )


def main() -> None:
    rows = []
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            found = measure(name, Path(scratch))
        rows.append([name, CASES[name].hardware, *found.cells()])
        print(*rows[-1], sep=" | ", file=sys.stderr)
        for fault in found.faults:
            print(f"{name}: {fault}", flush=True)
    titles = ["peak GiB (the plan)", "kernels a token (the plan)", "bytes over the minimum", "the update's share"]
    titles.append("its FLOPs over those needed")
    print(tabulate(rows, ["case", "hardware", *titles], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
