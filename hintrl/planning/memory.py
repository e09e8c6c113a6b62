"""Memory on one chip in each phase of a step: what a program needs, with all that stays resident around it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from hintrl.learning.batches import Batcher, empty_terms
from hintrl.learning.packing import Load, lay_out
from hintrl.learning.update import Rule, add_gradient, apply_gradient
from hintrl.logs import log
from hintrl.model import placement
from hintrl.model.decoder import Decoder, Params
from hintrl.rl.objective import Scores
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

    rule: Rule
    batcher: Batcher
    sampler: Sampler
    teacher: Sampler | None


class Program(NamedTuple):
    name: str
    resident: float
    function: Any  # jitted
    arguments: tuple[Any, ...]


def phases(job: Job, compiling: bool = True) -> Iterator[Phase]:
    return (_compile(x) if compiling else Phase(x.name, x.resident, None) for x in programs_of(job))


def programs_of(job: Job) -> Iterator[Program]:
    model, decoder = job.rule.policy.model, job.sampler.model
    params, moments = job.rule.optimizer.abstract_params(), job.rule.optimizer.abstract_state()
    base = _abstract_weights(model)
    frozen = base if model.lora else {}
    reference = base if job.rule.loss.kl_weight and not model.lora else {}
    taught = _abstract_weights(job.teacher.model) if job.teacher else {}
    always = _bytes((params, moments, frozen, reference, taught))

    weights = {**frozen, **params}
    moving = placement.to_move(decoder, weights)
    copies: dict[str, Any] = {
        n: jax.ShapeDtypeStruct(w.shape, decoder.dtype, sharding=decoder.shardings([n])[n]) for n, w in moving.items()
    }
    sampling = always + _bytes(copies)
    yield _program("cast", always, placement.cast, decoder, moving)
    yield from _sampling("", job.sampler, job.batcher.group_size, {**weights, **copies}, sampling)
    if job.teacher:  # one sampler runs dry, and frees its cache, before the other starts
        yield from _sampling("teacher ", job.teacher, 1, taught, sampling)

    batcher, updating = job.batcher, always + _bytes(params)
    terms = empty_terms(batcher.groups, batcher.group_size, batcher.max_new_tokens)
    batch = (
        Scores(*[terms.old_log_probs_GT] * 2),
        terms,
        lay_out([Load(batcher.packer.sizes[-1])] * batcher.packer.shards),
    )
    yield _program("update", updating, add_gradient, job.rule, weights, params, *batch)
    yield _program("optimizer", updating, apply_gradient, job.rule.optimizer, params, moments, params, 0.0)


def _sampling(label: str, sampler: Sampler, count: int, weights: Params, resident: float) -> Iterator[Program]:
    model, shapes = sampler.model, sampler.shapes(count)
    shape, batch = shapes[-1], sampler.settings.prefill_batch * model.layout.batch_shards
    cache = _abstract_cache(model, shape)
    resident += _bytes(cache)
    yield _program(
        f"{label}prefill", resident, programs.prefill, model, weights, splice.cut([], batch, shape.prompt_length)
    )
    new = _abstract_cache(model, replace(shape, prompts=batch)).prompts
    yield _program(
        f"{label}insert", resident + _bytes(new), programs.insert, model, cache.prompts, new, np.zeros(batch, np.int32)
    )
    arguments = (model, sampler.rule, shape.seats, weights, *cache, empty_rows(shape.slots))
    yield _program(f"{label}decode", resident, programs.decode_chunk, *arguments)
    if len(shapes) > 1:
        orders = (np.zeros(size, np.int32) for size in (shapes[-2].slots, shapes[-2].prompts))
        yield _program(f"{label}resize", resident, programs.resize, model, cache, *orders)


def _program(name: str, resident: float, function: Any, *arguments: Any) -> Program:
    return Program(name, resident, function if hasattr(function, "lower") else function.__wrapped__, arguments)


def _compile(program: Program) -> Phase:
    name, resident = program.name, program.resident
    log.info("Compiling %s.", name)
    try:
        compiled = program.function.lower(*program.arguments).compile()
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
