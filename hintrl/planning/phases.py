"""The phases of a step: each one's real program at its largest shapes, with all that stays resident around it."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from hintrl.assembly import memory
from hintrl.learning.packing import Entry, Load, lay_out
from hintrl.learning.update import add_gradient, apply_gradient
from hintrl.model import placement
from hintrl.planning.absent import AbsentRun
from hintrl.rl.terms import empty_terms
from hintrl.sampling import engine
from hintrl.sampling.sampler import Sampler, slots_of, windows_of
from hintrl.support.logs import log


class Phase(NamedTuple):
    name: str
    resident: float  # bytes that other programs left there
    estimate: float  # of its own bytes
    function: Any  # jitted
    arguments: tuple[Any, ...]


def phases(run: AbsentRun) -> Iterator[Phase]:
    rule, batcher, optimizer = run.rule, run.batcher, run.rule.optimizer
    weights, copies = memory.trained_with(rule), memory.decode_copies(rule)
    taught = memory.abstract_weights(run.teacher.engine.model) if run.teacher else {}
    taught_pool = memory.abstract_pool(run.teacher.engine.model, run.teacher.paging) if run.teacher else ()
    always = memory.trainer_bytes(rule) + memory.bytes_of((taught, taught_pool))

    moving = {name: weights[name] for name in copies}
    yield Phase("cast", always, memory.bytes_of(copies), _jitted(placement.cast), (run.sampler.engine.model, moving))
    sampling = always + memory.bytes_of((copies, memory.abstract_pool(run.sampler.engine.model, run.sampler.paging)))
    yield from _sampling("", run.sampler, {**weights, **copies}, sampling)
    if run.teacher:
        yield from _sampling("teacher ", run.teacher, taught, sampling)

    params = optimizer.abstract_params()
    terms = empty_terms(batcher.groups, batcher.group_size, batcher.max_new_tokens, rule.loss.data_names)
    teaching, load = rule.policy.teaching, Load(batcher.packer.sizes[-1])
    load.take(Entry((0,), (0,), 0, (0,) if teaching else ()))
    table, buffers = rule.policy.blank_scores(terms.old_log_probs_GT), lay_out([load] * batcher.packer.shards)
    teacher = teaching and teaching.weights(
        weights, memory.abstract_weights(rule.policy.model), memory.own_teacher(rule)
    )
    updating = always + memory.bytes_of(params)
    yield Phase(
        "update",
        updating,
        memory.update_bytes(rule, batcher),
        add_gradient,
        (rule, weights, params, table, terms, buffers, teacher),
    )
    largest = max(map(memory.bytes_of, params.values()))
    yield Phase(
        "optimizer", updating, largest, apply_gradient, (optimizer, params, optimizer.abstract_state(), params, 0.0)
    )


def compile_phase(phase: Phase) -> tuple[float, str]:
    """Its own bytes by the compiler's account, and its text."""
    log.info("Compiling %s.", phase.name)
    try:
        compiled = phase.function.lower(*phase.arguments).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log.info("The compiler refused it: %s", re.sub(r"\s+", " ", str(error))[:240])
        return math.inf, ""
    found = compiled.memory_analysis()
    own = found.temp_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return own + found.generated_code_size_in_bytes, compiled.as_text()


def _sampling(label: str, sampler: Sampler, weights: dict[str, Any], resident: float) -> Iterator[Phase]:
    model, paging = sampler.engine.model, sampler.paging
    pool, windows, slots = (
        memory.abstract_pool(model, paging),
        windows_of(paging, paging.prefill_pages, []),
        slots_of(paging, paging.slots, []),
    )
    yield Phase(
        f"{label}prefill",
        resident,
        memory.prefill_bytes(model, paging),
        _jitted(engine.prefill),
        (model, weights, pool, windows),
    )
    arguments = model, sampler.engine.rule, weights, pool, slots
    yield Phase(f"{label}decode", resident, memory.decode_bytes(model, paging), _jitted(engine.decode_chunk), arguments)


def _jitted(broadcast: Any) -> Any:
    return broadcast.on_this_host
