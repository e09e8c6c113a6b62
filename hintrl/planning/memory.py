"""Memory on one chip in each phase of a step: what a program needs, with all that stays resident around it."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from hintrl.learning.packing import Pack, Packer, Row
from hintrl.logs import log
from hintrl.model import placement
from hintrl.model.decoder import Decoder, Params
from hintrl.rl import objective, optimizer
from hintrl.rl.losses import LossSettings
from hintrl.rl.objective import Policy
from hintrl.rl.optimizer import AdamSettings
from hintrl.sampling import programs, splice
from hintrl.sampling.sampler import Sampler, empty_rows


class Phase(NamedTuple):
    name: str
    resident: float  # bytes that other programs left there
    program: float | None  # bytes of its own; None until it is compiled
    hlo: str = ""


@dataclass(frozen=True)
class Job:
    """The real parts of a run, on a mesh of absent devices."""

    policy: Policy
    loss: LossSettings
    adam: AdamSettings
    packer: Packer
    sampler: Sampler
    group_size: int
    teacher: Sampler | None


def phases(job: Job, compiling: bool = True) -> Iterator[Phase]:
    model, decoder = job.policy.model, job.sampler.model
    state = optimizer.abstract_state(model)
    base = _abstract_weights(model)
    frozen = base if model.lora else {}
    reference = base if job.loss.kl_weight and not model.lora else {}
    taught = _abstract_weights(job.teacher.model) if job.teacher else {}
    always = _bytes((state, frozen, reference, taught))
    phase = functools.partial(_phase, compiling)

    weights = {**frozen, **state.params}
    moving = placement.to_move(decoder, weights)
    copies: dict[str, Any] = {
        n: jax.ShapeDtypeStruct(w.shape, decoder.dtype, sharding=decoder.shardings([n])[n]) for n, w in moving.items()
    }
    sampling = always + _bytes(copies)
    yield phase("cast", always, placement.cast, decoder, moving)
    yield from _sampling("", job.sampler, job.group_size, {**weights, **copies}, sampling, phase)
    if job.teacher:  # one sampler runs dry, and frees its cache, before the other starts
        yield from _sampling("teacher ", job.teacher, 1, taught, sampling, phase)

    response = (0,) * job.packer.max_new_tokens
    row = Row((0,) * job.packer.max_prompt_tokens, (), response, None, 0.0, old_log_probs=np.zeros(len(response)))
    packs = [Pack(row.prompt, [row])]
    batch, grads = (job.packer.tokens(packs), job.packer.terms(packs)), state.params
    updating = always + _bytes(grads)
    yield phase("update", updating, objective.accumulate, job.policy, job.loss, weights, grads, *batch)
    yield phase("optimizer", updating, optimizer.apply_grads, model, job.adam, state, grads, 0.0)


def _sampling(
    label: str, sampler: Sampler, count: int, weights: Params, resident: float, phase: Any
) -> Iterator[Phase]:
    model, shapes = sampler.model, sampler.shapes(count)
    shape, batch = shapes[-1], sampler.settings.prefill_batch * model.layout.batch_shards
    cache = _abstract_cache(model, shape)
    resident += _bytes(cache)
    yield phase(
        f"{label}prefill", resident, programs.prefill, model, weights, splice.cut([], batch, shape.prompt_length)
    )
    new = _abstract_cache(model, replace(shape, prompts=batch)).prompts
    yield phase(
        f"{label}insert", resident + _bytes(new), programs.insert, model, cache.prompts, new, np.zeros(batch, np.int32)
    )
    arguments = (model, sampler.rule, shape.seats, weights, *cache, empty_rows(shape.slots))
    yield phase(f"{label}decode", resident, programs.decode_chunk, *arguments)
    if len(shapes) > 1:
        orders = (np.zeros(size, np.int32) for size in (shapes[-2].slots, shapes[-2].prompts))
        yield phase(f"{label}resize", resident, programs.resize, model, cache, *orders)


def _phase(compiling: bool, name: str, resident: float, program: Any, *arguments: Any) -> Phase:
    if not compiling:
        return Phase(name, resident, None)
    log.info("Compiling %s.", name)
    try:
        compiled = program.__wrapped__.lower(*arguments).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log.info("The compiler refused it: %s", re.sub(r"\s+", " ", str(error))[:240])
        return Phase(name, resident, math.inf)
    memory = compiled.memory_analysis()
    own = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    own += memory.generated_code_size_in_bytes
    return Phase(name, resident, own, compiled.as_text())


def _abstract_weights(model: Decoder) -> dict[str, Any]:
    weights = model.spec.weights()
    return {
        name: jax.ShapeDtypeStruct(weights[name].shape, model.dtype, sharding=at)
        for name, at in model.shardings(weights).items()
    }


def _abstract_cache(model: Decoder, shape: programs.Shape) -> programs.Cache:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=programs.cache_sharding(model, x)),
        jax.eval_shape(lambda: programs.empty_cache(model, shape)),
    )


def _bytes(tree: Any) -> float:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
