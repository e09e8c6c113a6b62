"""What a job checks on its accelerator before it loads any weights: its kernels, its programs and its memory."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax

from hintrl.errors import HintRLError, first_line
from hintrl.model.attention import views
from hintrl.model.attention.autotune import Attempt, choose_kernel, describe_device, fall_back
from hintrl.model.attention.kernels import plain_kernels
from hintrl.model.attention.trials import PackedTrial, PagedTrial, Trial
from hintrl.model.grouped.choice import fault_of
from hintrl.model.grouped.kernels import GroupedKernel, TileLoop
from hintrl.model.parts.experts import Experts
from hintrl.parallel.allocators import return_freed_memory
from hintrl.parallel.hosts import everywhere
from hintrl.parallel.slices import GIB
from hintrl.planning import memory
from hintrl.planning.phases import Phase, RunShapes, compile_each, every_shape, phases, sampling_phases, shapes_of
from hintrl.planning.run_spec import RunSpec
from hintrl.sampling.sampler import Sampler
from hintrl.support.logs import log

B = TypeVar("B", bound=RunSpec)
KERNEL_OF_PHASE = {"prefill": "paged", "decode": "paged", "update": "packed"}
SLOW_TO_COMPILE = 10**7  # weights. A smaller model compiles each program in a moment, when it is first needed
_COPY = re.compile(r"= \w+\[([\d,]+)\]\S* (?:copy|transpose)\(")


class Precompiled(NamedTuple):
    """One program, after the compiler has seen it."""

    name: str
    total_bytes: float = 0
    copies_pool: bool = False
    fault: str = ""


def with_chosen_kernels(run: B, stored: Mapping[str, Any]) -> B:
    """The run with kernels that were checked and timed here. `stored` are the choices of the run that it resumes.

    Only process 0 runs this. The kernels reach the other hosts inside each program's arguments.
    """
    plain = plain_kernels(run.layout.platform)
    choices = {}
    for role, usual in run.kernels._asdict().items():
        if usual != getattr(plain, role):
            choices[role] = choose_kernel(usual, _trials(run, role), stored.get(role))
    return replace(run, kernel_choices=choices, grouped_kernel=_checked_grouped_kernel(run))


def _checked_grouped_kernel(run: RunSpec) -> GroupedKernel:
    """The experts' kernel, or the plain one if it fails at their sizes."""
    kernel = run.model.grouped_kernel
    for experts in _mixtures_with_a_kernel(run):
        if fault := fault_of(kernel, run.layout.platform, run.dtype, 2 * experts.hidden_width, experts.width):
            return _plain_grouped_kernel(run, fault)
    return kernel


def _mixtures_with_a_kernel(run: RunSpec) -> set[Experts]:
    """The kinds of experts in the policy and its guide, unless they run in plain JAX."""
    if isinstance(run.model.grouped_kernel, TileLoop):
        return set()
    return {one for spec in filter(None, (run.spec, run.guide_spec)) for one in spec.mixtures.values()}


def _plain_grouped_kernel(run: RunSpec, fault: str) -> GroupedKernel:
    log.warning(
        "The experts' kernel %s fails on %s (%s), so they run in plain JAX, which is far slower. Please report this "
        "line.",
        run.model.grouped_kernel,
        describe_device(),
        fault,
    )
    return TileLoop(run.layout.platform)


def precompiled(run: B, training: bool, teacher: RunSpec | None = None) -> B:
    """The run, once its programs have compiled and are known to fit. A kernel that does not compile is replaced."""
    config = run.config
    is_plain_cpu = run.layout.platform == "cpu" and not run.kernel_choices
    if is_plain_cpu and not (config.rollout.pool_tokens or config.rollout.slots or config.optim.buffer_tokens):
        return run  # its sizes were fitted
    job = shapes_of(run, teacher) if training else Sampler(run.engine, run.paging(teacher=teacher))
    if is_plain_cpu:
        shared = replace(run, capacity=run.capacity * jax.local_device_count() / run.layout.mesh.local_mesh.size)
        for phase in _phases_of(job):
            _refuse_if_too_large(shared, phase.name, phase.resident + phase.estimate)
        return run
    for phase in _phases_of(job):
        _refuse_if_too_large(run, phase.name, phase.resident)

    programs = _compile_all(job)
    for program in programs:
        if program.fault:
            return precompiled(_without_kernel_of(run, program), training, teacher)
        _refuse_if_too_large(run, program.name, program.total_bytes)
    for program in programs:
        if program.copies_pool:
            log.warning(
                "The %s program copies the KV cache's pool, which will slow it. A smaller rollout.pool_tokens limits "
                "that. Please report this line: %s, %s on %s.",
                program.name,
                run.kernels.paged,
                run.spec.heads,
                describe_device(),
            )
    return run


def compile_ahead(job: RunShapes, samples: bool) -> None:
    """Compiles a run's bucketed shapes side by side, where each would else hold up a step in turn."""
    if job.rule.policy.model.spec.weight_count >= SLOW_TO_COMPILE:
        _compile_every_shape(job, samples)


@everywhere
def _compile_every_shape(job: RunShapes, samples: bool) -> None:
    for _ in compile_each(list(every_shape(job, samples))):
        pass
    return_freed_memory()


def copies_array(program_text: str, size: int) -> bool:
    """Whether a compiled program copies or transposes an array of so many numbers."""
    return any(math.prod(map(int, shape.split(","))) == size for shape in _COPY.findall(program_text))


def _trials(run: RunSpec, role: str) -> list[Trial]:
    platform = run.layout.platform
    specs = [run.spec]
    if role == "packed" and run.guide_spec:
        specs.append(run.guide_spec)
    trials: list[Trial] = []
    for spec in specs:
        if role == "packed":
            heads = views.heads_on_device(run.layout, spec.heads)
            trials.append(PackedTrial(platform, heads, run.dtype, any(spec.windows)))
        else:
            heads = views.heads_on_device(run.layout.for_decoding(), spec.heads)
            trials.append(PagedTrial(platform, heads, run.dtype, any(spec.windows), run.device_sizes.page_tokens))
    return trials


def _phases_of(job: RunShapes | Sampler) -> list[Phase]:
    """A hint teacher's programs are left to its own check."""
    if isinstance(job, Sampler):
        return list(sampling_phases(job, memory.sampler_bytes(job.engine.model, job.paging)))
    return [phase for phase in phases(job) if not phase.name.startswith("teacher")]


@everywhere
def _compile_all(job: RunShapes | Sampler) -> list[Precompiled]:
    """Compiles each program, up to the first fault. Every host does, and so has them for the first step."""
    sampler = job if isinstance(job, Sampler) else job.sampler
    pool = memory.abstract_pool(sampler.engine.model, sampler.paging.pages, sampler.paging.page_tokens)
    pool_size = math.prod(pool.sharding.shard_shape(pool.shape))
    programs: list[Precompiled] = []
    all_phases = _phases_of(job)
    try:
        for phase, compiled in compile_each(all_phases):
            copies_pool = KERNEL_OF_PHASE.get(phase.name) == "paged" and copies_array(compiled.text, pool_size)
            programs.append(Precompiled(phase.name, phase.resident + compiled.own_bytes, copies_pool))
    except Exception as error:  # a kernel's compiler raises all kinds
        programs.append(Precompiled(all_phases[len(programs)].name, fault=first_line(error)))
    return programs


def _without_kernel_of(run: B, program: Precompiled) -> B:
    """The run without the program's attention kernel or, if that is already plain, without the experts'."""
    role = KERNEL_OF_PHASE.get(program.name, "")
    chosen = run.kernel_choices.get(role)
    if not chosen or chosen.kernel in plain_kernels(run.layout.platform):
        if role and _mixtures_with_a_kernel(run):
            return replace(run, grouped_kernel=_plain_grouped_kernel(run, program.fault))
        raise HintRLError(f"The {program.name} program does not compile on {describe_device()} ({program.fault}).")
    failed = Attempt(chosen.kernel, fault=f"failed in the {program.name} program ({program.fault})")
    replaced = fall_back(replace(chosen, attempts=(*chosen.attempts, failed)), _trials(run, role))
    return replace(run, kernel_choices={**run.kernel_choices, role: replaced})


def _refuse_if_too_large(run: RunSpec, name: str, needed: float) -> None:
    if needed <= run.capacity:
        return
    amount = "more than that" if needed == math.inf else f"{needed / GIB:.2f} GiB"
    raise HintRLError(
        f"This job does not fit. A device has {run.capacity / GIB:.2f} GiB, and the {name} phase needs {amount}. "
        "Use more devices, set lora.rank, or lower optim.buffer_tokens, rollout.pool_tokens or rollout.slots. "
        "`hintrl plan` shows each phase's memory."
    )
