"""From counted work to seconds."""

import statistics
import time
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hintrl.assembly import memory
from hintrl.learning.scoring import Policy
from hintrl.model.decoder import Decoder
from hintrl.model.products import product
from hintrl.planning.simulation import Work
from hintrl.sampling.sampler import Sampler


class Rates(NamedTuple):
    """Of one device, a second."""

    flops: float
    bandwidth: float


# The shares of the peak rates that a run is taken to reach, at worst and at best. docs/tpu.md has their sources.
ON_TPU, ON_CPU = (Rates(0.35, 0.3), Rates(0.55, 0.7)), (Rates(0.5, 0.5), Rates(0.8, 0.9))


class Seconds(NamedTuple):
    update: float  # with the scoring passes
    weights: float  # reading them, in decoding
    cache: float
    prefill: float
    wide_products: float  # what decoding adds where it has so many rows that multiplying takes longer than reading


def seconds(work: Work, sampler: Sampler, rates: Rates, policy: Policy | None = None) -> Seconds:
    """A product costs 2 FLOPs a weight. Training takes three, one more to rematerialise, and one fewer under LoRA."""
    model, paging = sampler.engine.model, sampler.paging
    per_token = 2 * model.spec.weights_per_token / model.layout.mesh.shape["tensor"] / rates.flops
    per_row = per_token * paging.shards / model.layout.batch_shards
    weights = memory.abstract_weights(model)
    read = (
        memory.bytes_of([w for name, w in weights.items() if name != "embed" or model.spec.tied_head]) / rates.bandwidth
    )
    cached_token = memory.bytes_of(memory.abstract_caches(model, replace(paging, pages=1, page_tokens=1)))
    trained, teacher = policy and policy.model, policy and policy.teaching and policy.teaching.model
    taught = work.taught * teacher.spec.weights_per_token / model.spec.weights_per_token if teacher else 0
    products = 3 + (trained.remat and trained.remat_policy != "products") - bool(trained.lora) if trained else 0
    return Seconds(
        update=per_token * (products * work.trained + work.scored + taught),
        prefill=sum(calls * max(read, tokens * per_row) for tokens, calls in work.prefills.items()),
        weights=read * work.decode_steps.total(),
        wide_products=sum(steps * max(slots * per_row - read, 0) for slots, steps in work.decode_steps.items()),
        cache=work.cache_read * cached_token / rates.bandwidth,
    )


def rates_here(model: Decoder) -> Rates:
    """Measured on the model's own kind of product: with many rows for FLOPs, and with four for bandwidth."""
    width = model.spec.width

    def timed(rows: int, columns: int) -> float:
        x, matrix = jnp.ones((rows, width), model.dtype), jnp.ones((columns, width), model.dtype)
        multiply, times = jax.jit(lambda x, matrix: product(model.layout.for_decoding(), x, matrix, 1)), []
        for _ in range(8):
            started = time.perf_counter()
            multiply(x, matrix).block_until_ready()
            times.append(time.perf_counter() - started)
        return statistics.median(times[1:])

    columns = 2**26 // width
    return Rates(
        2 * 1024 * 4096 * width / timed(1024, 4096),
        columns * width * jnp.dtype(model.dtype).itemsize / timed(4, columns),
    )
