"""The phases of a step: each one's real program at its largest shapes, with all that stays resident around it."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from hintrl.model import placement
from hintrl.model.decoder import Caches
from hintrl.planning import memory
from hintrl.planning.run_spec import RunSpec
from hintrl.records import Passage, Prompt
from hintrl.rl.terms import empty_terms
from hintrl.sampling import engine
from hintrl.sampling.inputs import prefills_of, slots_of
from hintrl.sampling.sampler import Sampler
from hintrl.support import buckets
from hintrl.support.logs import activity, log
from hintrl.training.batches import Batcher
from hintrl.training.packing import Bin, lay_out
from hintrl.training.state import Rule
from hintrl.training.update import add_gradient, apply_gradient

MOST_COMPILING = 8


@dataclass(frozen=True)
class RunShapes:
    """The parts of a run that fix its programs. They hold no weights and no text."""

    rule: Rule
    batcher: Batcher
    sampler: Sampler
    teacher: Sampler | None
    judges_bytes: float


def shapes_of(policy: RunSpec, teacher: RunSpec | None = None) -> RunShapes:
    return RunShapes(
        rule=policy.rule,
        batcher=policy.batcher(_no_tokens),
        sampler=Sampler(policy.engine, policy.paging(training=True, teacher=teacher)),
        teacher=Sampler(teacher.engine, teacher.paging()) if teacher else None,
        judges_bytes=policy.judges_bytes,
    )


class Phase(NamedTuple):
    name: str
    resident: float  # bytes that other programs left there
    estimate: float  # of its own bytes
    function: Any  # jitted
    arguments: tuple[Any, ...]

    @property
    def file_name(self) -> str:
        return f"{self.name.replace(' ', '_')}.txt"


class Compiled(NamedTuple):
    own_bytes: float  # by the compiler's account; infinite if it found no room
    text: str


def phases(run: RunShapes) -> Iterator[Phase]:
    always = memory.trainer_bytes(run.rule) + run.judges_bytes
    if run.teacher:
        always += memory.sampler_bytes(run.teacher.engine.model, run.teacher.paging)

    model = run.sampler.engine.model
    weights = memory.trained_with(run.rule)
    copies = memory.bytes_of(memory.decode_copies(run.rule))
    moving = placement.to_be_copied(model, weights)
    in_transit = memory.bytes_of(moving) / 2 if model.layout.mesh.size > 1 else 0
    yield Phase("cast", always, copies + in_transit, _jitted(placement.cast), (model, moving))

    sampling = always + copies + memory.bytes_of(memory.abstract_caches(model, run.sampler.paging))
    yield from sampling_phases(run.sampler, sampling, weights)
    if run.teacher:
        for phase in sampling_phases(run.teacher, sampling):
            yield phase._replace(name=f"teacher {phase.name}")

    updating = always + memory.bytes_of(run.rule.optimizer.abstract_params())  # with the gradient
    arguments = _one_pass(run, run.batcher.packer.sizes[-1])
    yield Phase("update", updating, memory.update_bytes(run.rule, run.batcher), add_gradient, arguments)
    yield _optimizer_phase(run.rule, updating)


def sampling_phases(sampler: Sampler, resident: float, weights: dict[str, Any] | None = None) -> Iterator[Phase]:
    """Prefill and decoding. `weights` are what the sampler is given, by default the model's own without adapters."""
    yield _prefill_phase(sampler, resident, weights, sampler.paging.prefill_pages)
    yield _decode_phase(sampler, resident, weights, sampler.paging.slots)


def every_shape(run: RunShapes, samples: bool) -> Iterator[Phase]:
    """A step's larger programs at each of their bucketed shapes, with the slowest to compile first."""
    weights = memory.trained_with(run.rule)
    paging = run.sampler.paging
    if samples:
        for slots in reversed(paging.decode_widths):
            yield _decode_phase(run.sampler, 0, weights, slots)._replace(name=f"decode of {slots} rows")
        for pages in paging.prefill_widths:
            yield _prefill_phase(run.sampler, 0, weights, pages)._replace(name=f"prefill of {pages} pages")
    for tokens in run.batcher.packer.sizes:
        yield Phase(f"update of {tokens} tokens", 0, 0, add_gradient, _one_pass(run, tokens))
    yield _optimizer_phase(run.rule, 0)


def _prefill_phase(sampler: Sampler, resident: float, weights: dict[str, Any] | None, pages: int) -> Phase:
    paging = sampler.paging
    model = engine.sized_for(sampler.engine.model, np.full((1, pages), paging.table_width()))
    arguments = model, *_params_and_caches(sampler, weights), prefills_of(paging, pages, [], model.spec.route_shape)
    return Phase("prefill", resident, memory.prefill_bytes(model, paging), _jitted(engine.prefill), arguments)


def _decode_phase(sampler: Sampler, resident: float, weights: dict[str, Any] | None, slots: int) -> Phase:
    """Decoding, by rows that fill the pool or their tables."""
    paging = sampler.paging
    pages_each = min(paging.table_width(), buckets.ceil_div(paging.pages, slots))
    model = engine.sized_for(sampler.engine.model, np.full((1, slots), pages_each))
    static = model, sampler.engine.rule, paging.page_tokens
    arguments = *static, *_params_and_caches(sampler, weights), slots_of(paging, slots, [])
    return Phase("decode", resident, memory.decode_bytes(model, paging), _jitted(engine.decode_chunk), arguments)


def _params_and_caches(sampler: Sampler, weights: dict[str, Any] | None) -> tuple[dict[str, Any], Caches]:
    model = sampler.engine.model
    params = placement.abstract_placed(model, weights or memory.abstract_weights(model))
    return params, memory.abstract_caches(model, sampler.paging)


def _optimizer_phase(rule: Rule, resident: float) -> Phase:
    params = rule.optimizer.abstract_params()
    arguments = rule.optimizer, params, rule.optimizer.abstract_state(), params, 0.0
    return Phase("optimizer", resident, max(map(memory.bytes_of, params.values())), apply_gradient, arguments)


def lower_phase(phase: Phase, mesh: Any) -> str:
    """Its StableHLO, for the devices of a mesh that is not there. This needs no compiler."""
    with jax.sharding.use_abstract_mesh(mesh):
        traced = phase.function.trace(*phase.arguments)
        return traced.lower(lowering_platforms=(mesh.abstract_device.platform,)).as_text()


def compile_each(all_phases: Sequence[Phase]) -> Iterator[tuple[Phase, Compiled]]:
    """Each phase with its program, in order. Several compile at once, since XLA keeps about one core busy with each."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_COMPILING))
    try:
        programs = [pool.submit(compile_phase, phase) for phase in all_phases]
        for number, (phase, program) in enumerate(zip(all_phases, programs, strict=True), 1):
            with activity(f"Compiling program {number} of {len(all_phases)}: {phase.name}", announce=True):
                compiled = program.result()
            yield phase, compiled
    finally:
        pool.shutdown(cancel_futures=True)


def compile_phase(phase: Phase) -> Compiled:
    try:
        compiled = phase.function.lower(*phase.arguments).compile()
    except jax.errors.JaxRuntimeError as error:
        # A kernel whose blocks or tables pass the chip's small memories is at fault, however large the slice.
        if "RESOURCE_EXHAUSTED" not in str(error) or re.search(r"space [sv]mem", str(error)):
            raise
        log.info("The compiler refused it: %s", re.sub(r"\s+", " ", str(error))[:240])
        return Compiled(math.inf, "")
    found = compiled.memory_analysis()
    results = found.output_size_in_bytes - found.alias_size_in_bytes
    return Compiled(found.temp_size_in_bytes + results + found.generated_code_size_in_bytes, compiled.as_text())


def _one_pass(run: RunShapes, tokens: int) -> tuple[Any, ...]:
    """The arguments of `add_gradient`, for a buffer of so many tokens."""
    rule = run.rule
    batcher = run.batcher
    guide = rule.policy.guide
    weights = memory.trained_with(rule)
    terms = empty_terms(batcher.groups, batcher.group_size, batcher.max_new_tokens, rule.loss.data_names)
    replicated = rule.policy.model.layout.sharding()
    terms = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated), terms)
    one = Bin(tokens, batcher.packer.kernel)
    one.take(Passage((0,), (0,), 0, (0,) if guide else ()))
    buffers = lay_out([one] * batcher.packer.shards, rule.replayed)
    table = rule.policy.blank_scores(terms.old_log_probs_GT)
    guide_params = guide and guide.weights(weights, memory.abstract_weights(rule.policy.model), memory.own_guide(rule))
    return rule, weights, rule.optimizer.abstract_params(), table, terms, buffers, guide_params


def _no_tokens(prompt: Prompt) -> tuple[int, ...]:
    return ()


def _jitted(broadcast: Any) -> Any:
    return broadcast.on_this_host
