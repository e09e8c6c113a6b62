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
from hintrl.planning.counters import Work
from hintrl.sampling.sampler import Sampler


class Rates(NamedTuple):
    """Of one device, a second."""

    flops: float
    bandwidth: float


# The shares of the peak rates that a run is taken to reach, at worst and at best. docs/tpu.md has their sources.
ON_TPU = Rates(0.35, 0.3), Rates(0.55, 0.7)
ON_CPU = Rates(0.5, 0.5), Rates(0.8, 0.9)


class Seconds(NamedTuple):
    update: float  # with the scoring passes
    weights: float  # reading them, in decoding
    cache: float
    prefill: float
    wide_products: float  # what decoding adds where it has so many rows that multiplying takes longer than reading


def seconds(work: Work, sampler: Sampler, rates: Rates, policy: Policy | None = None) -> Seconds:
    """The time that the work takes at those rates. `policy` is what is trained, if anything is."""
    model = sampler.engine.model
    paging = sampler.paging
    token_seconds = 2 * model.spec.weights_per_token / model.layout.mesh.shape["tensor"] / rates.flops
    row_seconds = token_seconds * paging.shards / model.layout.batch_shards
    weights_seconds = _bytes_multiplied(model) / rates.bandwidth
    cached_token_bytes = memory.bytes_of(memory.abstract_caches(model, replace(paging, pages=1, page_tokens=1)))

    prefill = 0.0
    for tokens, calls in work.prefills.items():
        prefill += calls * max(weights_seconds, tokens * row_seconds)
    wide_products = 0.0
    for slots, steps in work.decode_steps.items():
        wide_products += steps * max(slots * row_seconds - weights_seconds, 0)
    return Seconds(
        update=token_seconds * _forward_tokens(work, policy) if policy else 0.0,
        weights=weights_seconds * work.decode_steps.total(),
        cache=work.cache_read * cached_token_bytes / rates.bandwidth,
        prefill=prefill,
        wide_products=wide_products,
    )


def _bytes_multiplied(model: Decoder) -> float:
    """The weights that a decode step reads. An embedding that is not also the head is only looked up."""
    weights = memory.abstract_weights(model)
    if not model.spec.tied_head:
        del weights["embed"]
    return memory.bytes_of(weights)


def _forward_tokens(work: Work, policy: Policy) -> float:
    """The updates' work, as so many tokens of the policy's forward pass."""
    model = policy.model
    products = 2 if model.lora else 3  # forward, and the gradients of the inputs and of the weights
    if model.remat and model.remat_policy != "products":
        products += 1
    tokens: float = products * work.trained + work.scored
    if policy.guide:
        tokens += work.taught * policy.guide.model.spec.weights_per_token / model.spec.weights_per_token
    return tokens


def rates_here(model: Decoder) -> Rates:
    """This device's rates, on the model's own kind of product: with many rows for FLOPs, and four for bandwidth."""
    width = model.spec.width
    multiply = jax.jit(lambda x, matrix: product(model.layout.for_decoding(), x, matrix, 1))

    def timed(rows: int, columns: int) -> float:
        x = jnp.ones((rows, width), model.dtype)
        matrix = jnp.ones((columns, width), model.dtype)
        times = []
        for _ in range(8):
            started = time.perf_counter()
            multiply(x, matrix).block_until_ready()
            times.append(time.perf_counter() - started)
        return statistics.median(times[1:])

    beyond_any_cache = 2**26 // width
    return Rates(
        flops=2 * 1024 * 4096 * width / timed(1024, 4096),
        bandwidth=beyond_any_cache * width * jnp.dtype(model.dtype).itemsize / timed(4, beyond_any_cache),
    )
