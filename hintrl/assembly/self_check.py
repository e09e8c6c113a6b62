"""What a job checks on its accelerator before it loads any weights: its kernels, its programs and its memory."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax

from hintrl.assembly.blueprint import Blueprint
from hintrl.assembly.phases import Phase, RunShapes, compile_phase, phases, sampling_phases, shapes_of
from hintrl.costs import memory
from hintrl.errors import HintRLError, first_line
from hintrl.model.attention import views
from hintrl.model.attention.kernels import plain_kernels
from hintrl.parallel.hosts import everywhere
from hintrl.parallel.slices import GIB
from hintrl.sampling.sampler import Sampler
from hintrl.support.logs import log
from hintrl.tuning.choice import Attempt, choose_kernel, describe_device, fall_back
from hintrl.tuning.trials import PackedTrial, PagedTrial, Trial

B = TypeVar("B", bound=Blueprint)
KERNEL_OF_PHASE = {"prefill": "paged", "decode": "paged", "update": "packed"}
_COPY = re.compile(r"= \w+\[([\d,]+)\]\S* (?:copy|transpose)\(")


class Rehearsed(NamedTuple):
    """One program, after the compiler has seen it."""

    name: str
    total_bytes: float = 0
    copies_pool: bool = False
    fault: str = ""


def with_chosen_kernels(parts: B, stored: Mapping[str, Any]) -> B:
    """`parts`, with kernels that were checked and timed here. `stored` are the choices of the run that it resumes.

    Only process 0 runs this. The kernels reach the other hosts inside each program's arguments.
    """
    plain = plain_kernels(parts.layout.platform)
    choices = {}
    for role, usual in parts.kernels._asdict().items():
        if usual != getattr(plain, role):
            choices[role] = choose_kernel(usual, _trials(parts, role), stored.get(role))
    return replace(parts, kernel_choices=choices)


def rehearsed(parts: B, training: bool, teacher: Blueprint | None = None) -> B:
    """`parts`, once its programs have compiled and are known to fit. A kernel that does not compile is replaced."""
    config = parts.config
    is_plain_cpu = parts.layout.platform == "cpu" and not parts.kernel_choices
    if is_plain_cpu and not (config.rollout.pool_tokens or config.rollout.slots or config.optim.buffer_tokens):
        return parts  # its sizes were fitted
    job = shapes_of(parts, teacher) if training else Sampler(parts.engine, parts.paging(teacher=teacher))
    if is_plain_cpu:
        shared = replace(parts, capacity=parts.capacity * jax.local_device_count() / parts.layout.mesh.local_mesh.size)
        for phase in _phases_of(job):
            _refuse_if_too_large(shared, phase.name, phase.resident + phase.estimate)
        return parts
    for phase in _phases_of(job):
        _refuse_if_too_large(parts, phase.name, phase.resident)

    programs = _compile_all(job)
    for program in programs:
        if program.fault:
            return rehearsed(_without_kernel_of(parts, program), training, teacher)
        _refuse_if_too_large(parts, program.name, program.total_bytes)
    for program in programs:
        if program.copies_pool:
            log.warning(
                "The %s program copies the KV cache's pool, which will slow it. A smaller rollout.pool_tokens limits "
                "that. Please report this line: %s, %s on %s.",
                program.name,
                parts.kernels.paged,
                parts.spec.heads,
                describe_device(),
            )
    return parts


def copies_array(program_text: str, size: int) -> bool:
    """Whether a compiled program copies or transposes an array of so many numbers."""
    return any(math.prod(map(int, shape.split(","))) == size for shape in _COPY.findall(program_text))


def _trials(parts: Blueprint, role: str) -> list[Trial]:
    platform = parts.layout.platform
    specs = [parts.spec]
    if role == "packed" and parts.guide_spec:
        specs.append(parts.guide_spec)
    trials: list[Trial] = []
    for spec in specs:
        if role == "packed":
            heads = views.heads_on_device(parts.layout, spec.heads)
            trials.append(PackedTrial(platform, heads, parts.dtype, any(spec.windows)))
        else:
            heads = views.heads_on_device(parts.layout.for_decoding(), spec.heads)
            trials.append(PagedTrial(platform, heads, parts.dtype, any(spec.windows), parts.device_sizes.page_tokens))
    return trials


def _phases_of(job: RunShapes | Sampler) -> list[Phase]:
    """A hint teacher's programs are left to its own rehearsal."""
    if isinstance(job, Sampler):
        return list(sampling_phases(job, memory.sampler_bytes(job.engine.model, job.paging)))
    return [phase for phase in phases(job) if not phase.name.startswith("teacher")]


@everywhere
def _compile_all(job: RunShapes | Sampler) -> list[Rehearsed]:
    """Every host compiles, since a GPU's compiler shares its tuning among them. It stops at the first fault."""
    sampler = job if isinstance(job, Sampler) else job.sampler
    pool = memory.abstract_pool(sampler.engine.model, sampler.paging.pages, sampler.paging.page_tokens)
    pool_size = math.prod(pool.sharding.shard_shape(pool.shape))
    programs: list[Rehearsed] = []
    for phase in _phases_of(job):
        try:
            compiled = compile_phase(phase)
        except Exception as error:  # a kernel's compiler raises all kinds
            return [*programs, Rehearsed(phase.name, fault=first_line(error))]
        copies_pool = KERNEL_OF_PHASE.get(phase.name) == "paged" and copies_array(compiled.text, pool_size)
        programs.append(Rehearsed(phase.name, phase.resident + compiled.own_bytes, copies_pool))
    return programs


def _without_kernel_of(parts: B, program: Rehearsed) -> B:
    role = KERNEL_OF_PHASE.get(program.name, "")
    chosen = parts.kernel_choices.get(role)
    plain = plain_kernels(parts.layout.platform)._asdict().get(role)
    if not chosen or not plain or chosen.kernel == plain:
        raise HintRLError(f"The {program.name} program does not compile on {describe_device()} ({program.fault}).")
    failed = Attempt(chosen.kernel, fault=f"failed in the {program.name} program ({program.fault})")
    replaced = fall_back(replace(chosen, attempts=(*chosen.attempts, failed)), plain)
    return replace(parts, kernel_choices={**parts.kernel_choices, role: replaced})


def _refuse_if_too_large(parts: Blueprint, name: str, needed: float) -> None:
    if needed <= parts.capacity:
        return
    amount = "more than that" if needed == math.inf else f"{needed / GIB:.2f} GiB"
    raise HintRLError(
        f"This job does not fit. A device has {parts.capacity / GIB:.2f} GiB, and the {name} phase needs {amount}. "
        "Use more devices, set lora.rank, or lower optim.buffer_tokens, rollout.pool_tokens or rollout.slots. "
        "`hintrl plan` shows each phase's memory."
    )
