"""The phases of a step: each one's real program at its largest shapes, with all that stays resident around it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from hintrl.model import placement
from hintrl.planning import memory
from hintrl.planning.run_spec import RunSpec
from hintrl.records import Passage, Prompt
from hintrl.rl.terms import empty_terms
from hintrl.sampling import engine
from hintrl.sampling.inputs import prefills_of, slots_of
from hintrl.sampling.sampler import Sampler
from hintrl.support.logs import log
from hintrl.training.batches import Batcher
from hintrl.training.packing import Bin, lay_out
from hintrl.training.state import Rule
from hintrl.training.update import add_gradient, apply_gradient


@dataclass(frozen=True)
class RunShapes:
    """The parts of a run that fix its programs. They hold no weights and no text."""

    rule: Rule
    batcher: Batcher
    sampler: Sampler
    teacher: Sampler | None


def shapes_of(policy: RunSpec, teacher: RunSpec | None = None) -> RunShapes:
    return RunShapes(
        rule=policy.rule,
        batcher=policy.batcher(_no_tokens),
        sampler=Sampler(policy.engine, policy.paging(training=True, teacher=teacher)),
        teacher=Sampler(teacher.engine, teacher.paging()) if teacher else None,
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
    always = memory.trainer_bytes(run.rule)
    if run.teacher:
        always += memory.sampler_bytes(run.teacher.engine.model, run.teacher.paging)

    model = run.sampler.engine.model
    weights = memory.trained_with(run.rule)
    copies = memory.bytes_of(memory.decode_copies(run.rule))
    yield Phase("cast", always, copies, _jitted(placement.cast), (model, placement.to_be_copied(model, weights)))

    sampling = always + copies + memory.bytes_of(memory.abstract_caches(model, run.sampler.paging))
    yield from sampling_phases(run.sampler, sampling, weights)
    if run.teacher:
        for phase in sampling_phases(run.teacher, sampling):
            yield phase._replace(name=f"teacher {phase.name}")

    optimizer = run.rule.optimizer
    params = optimizer.abstract_params()
    updating = always + memory.bytes_of(params)  # with the gradient
    yield Phase("update", updating, memory.update_bytes(run.rule, run.batcher), add_gradient, _one_pass(run))
    largest = max(map(memory.bytes_of, params.values()))
    arguments = optimizer, params, optimizer.abstract_state(), params, 0.0
    yield Phase("optimizer", updating, largest, apply_gradient, arguments)


def sampling_phases(sampler: Sampler, resident: float, weights: dict[str, Any] | None = None) -> Iterator[Phase]:
    """Prefill and decoding. `weights` are what the sampler is given, by default the model's own without adapters."""
    model = sampler.engine.model
    paging = sampler.paging
    params = placement.abstract_placed(model, weights or memory.abstract_weights(model))
    caches = memory.abstract_caches(model, paging)

    arguments: tuple[Any, ...] = model, params, caches, prefills_of(paging, paging.prefill_pages, [])
    yield Phase("prefill", resident, memory.prefill_bytes(model, paging), _jitted(engine.prefill), arguments)
    arguments = model, sampler.engine.rule, paging.page_tokens, params, caches, slots_of(paging, paging.slots, [])
    yield Phase("decode", resident, memory.decode_bytes(model, paging), _jitted(engine.decode_chunk), arguments)


def lower_phase(phase: Phase, mesh: Any) -> str:
    """Its StableHLO, for the devices of a mesh that is not there. This needs no compiler."""
    with jax.sharding.use_abstract_mesh(mesh):
        traced = phase.function.trace(*phase.arguments)
        return traced.lower(lowering_platforms=(mesh.abstract_device.platform,)).as_text()


def compile_phase(phase: Phase) -> Compiled:
    log.info("Compiling %s.", phase.name)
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


def _one_pass(run: RunShapes) -> tuple[Any, ...]:
    """The arguments of `add_gradient`, for the largest buffer."""
    rule = run.rule
    batcher = run.batcher
    guide = rule.policy.guide
    weights = memory.trained_with(rule)
    terms = empty_terms(batcher.groups, batcher.group_size, batcher.max_new_tokens, rule.loss.data_names)
    largest = Bin(batcher.packer.sizes[-1], batcher.packer.kernel)
    largest.take(Passage((0,), (0,), 0, (0,) if guide else ()))
    buffers = lay_out([largest] * batcher.packer.shards)
    table = rule.policy.blank_scores(terms.old_log_probs_GT)
    guide_params = guide and guide.weights(weights, memory.abstract_weights(rule.policy.model), memory.own_guide(rule))
    return rule, weights, rule.optimizer.abstract_params(), table, terms, buffers, guide_params


def _no_tokens(prompt: Prompt) -> tuple[int, ...]:
    return ()


def _jitted(broadcast: Any) -> Any:
    return broadcast.on_this_host
