"""The sampler's jitted programs: prefill, insert, decode a chunk, and resize.

The cache holds a pool of prompts and a pool of slots. A prompt's last token is left out of its
prefill and fed by each of its rollouts, so a new row needs no logits and starts like any other step.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model.attention import KeysValues, Seating
from hintrl.model.decoder import Decoder, Params
from hintrl.parallel.hosts import everywhere
from hintrl.sampling.choice import Choice, choose
from hintrl.sampling.splice import Pieces, splice


@dataclass(frozen=True)
class Shape:
    slots: int
    prompts: int
    seats: int  # how many slots can read one prompt at a time
    prompt_length: int
    new_length: int


@dataclass(frozen=True)
class DecodeRule:
    chunk: int
    top_k: int
    top_p: float
    stop_ids: tuple[int, ...]


class Prompts(NamedTuple):
    kv: KeysValues
    length_P: jax.Array  # without the last token
    last_token_P: jax.Array


class Cache(NamedTuple):
    prompts: Prompts
    own: jax.Array  # [L, S, K, T, 2H]: each key beside its value. A TPU would keep copying a last axis of only 64


class Rows(NamedTuple):
    """Each slot's state. It is small, so the host owns it and sends it with each chunk."""

    live_S: Any
    seat_S: Any
    length_S: Any
    limit_S: Any
    token_S: Any
    temperature_S: Any
    key_S2: Any


@everywhere
@functools.partial(jax.jit, static_argnums=(0, 1))
def empty_cache(model: Decoder, shape: Shape) -> Cache:
    L, K, H = model.spec.layers, model.spec.kv_heads, model.spec.head_width
    pool, none_P = (
        jnp.zeros((L, shape.prompts, K, shape.prompt_length, H), model.dtype),
        jnp.zeros(shape.prompts, jnp.int32),
    )
    own = jnp.zeros((L, shape.slots, K, shape.new_length, 2 * H), model.dtype)
    return _shard(model, Cache(Prompts(KeysValues(pool, pool), none_P, none_P), own))


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def prefill(model: Decoder, params: Params, pieces: Pieces) -> Prompts:
    tokens_PU = splice(pieces)
    length_P = jnp.maximum(pieces.length_P - 1, 0)
    mask_PU = jnp.arange(tokens_PU.shape[1]) < length_P[:, None]
    kv = model.apply({"params": params}, tokens_PU, mask_PU, method="prefill")
    return _shard(model, Prompts(kv, length_P, tokens_PU[jnp.arange(len(length_P)), length_P]))


@everywhere
@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def insert(model: Decoder, pool: Prompts, new: Prompts, place_P: Any) -> Prompts:
    """A place beyond the pool drops its prompt: that is how padding is discarded."""
    kv = KeysValues(*(old.at[:, place_P].set(x, mode="drop") for old, x in zip(pool.kv, new.kv, strict=True)))
    rest = (old.at[place_P].set(x, mode="drop") for old, x in zip(pool[1:], new[1:], strict=True))
    return _shard(model, Prompts(kv, *rest))


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def resize(model: Decoder, cache: Cache, slot_order: Any, prompt_order: Any) -> Cache:
    """A layer at a time: rows move between shards, and gathering all layers at once would not fit."""

    def take(stacked: jax.Array, order: Any) -> jax.Array:
        return jax.lax.map(lambda x: model.layout.constrain(x[order], "batch", "kv_heads"), stacked)

    pool = cache.prompts
    kv = KeysValues(*(take(x, prompt_order) for x in pool.kv))
    prompts = Prompts(kv, pool.length_P[prompt_order], pool.last_token_P[prompt_order])
    return _shard(model, Cache(prompts, take(cache.own, slot_order)))


@everywhere
@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=5)
def decode_chunk(
    model: Decoder, rule: DecodeRule, seats: int, params: Params, prompts: Prompts, own: jax.Array, rows: Rows
) -> tuple[jax.Array, Rows, Choice]:
    """Up to `rule.chunk` tokens for each live slot, as a Choice of [C, S]. It ends early when none is live."""
    slot_S = jnp.arange(len(rows.live_S))
    P, U = len(prompts.length_P), prompts.kv.keys.shape[3]
    prompt_S = rows.seat_S // seats
    taken_S = jnp.where(rows.live_S, rows.seat_S, P * seats)
    slot_PG = jnp.zeros(P * seats, jnp.int32).at[taken_S].set(slot_S, mode="drop").reshape(P, seats)
    in_use = jnp.where(rows.live_S, prompt_S + 1, 0).max()
    seating = Seating(slot_PG, rows.seat_S, jnp.arange(U) < prompts.length_P[:, None], in_use)
    State = tuple[jax.Array, jax.Array, Rows, Choice]

    def step(state: State) -> State:
        i, own, rows, chosen = state
        token_S = jnp.where(rows.length_S == 0, prompts.last_token_P[prompt_S], rows.token_S)
        position_S = prompts.length_P[prompt_S] + rows.length_S
        filled_S = jnp.where(rows.live_S, rows.length_S, 0)
        logits_SV, new = model.apply(
            {"params": params}, token_S, position_S, filled_S, own, prompts.kv, seating, method="decode"
        )
        own = _write(own, jnp.concatenate(new, axis=-1), rows.length_S)
        uniform_S2 = jax.vmap(_uniform_pair)(rows.key_S2, rows.length_S)
        choice = choose(logits_SV, uniform_S2, rows.temperature_S, rule.top_k, rule.top_p)
        length_S = rows.length_S + rows.live_S
        stopped_S = jnp.isin(choice.token, jnp.array(rule.stop_ids, jnp.int32))
        live_S = rows.live_S & ~stopped_S & (length_S < rows.limit_S)
        rows = rows._replace(live_S=live_S, length_S=length_S, token_S=choice.token)
        return i + 1, own, rows, Choice(*(past.at[i].set(x) for past, x in zip(chosen, choice, strict=True)))

    nothing = Choice(*(jnp.zeros((rule.chunk, len(slot_S)), dtype) for dtype in (jnp.int32, jnp.float32, jnp.float32)))
    _, own, rows, chosen = jax.lax.while_loop(
        lambda state: (state[0] < rule.chunk) & state[2].live_S.any(), step, (jnp.int32(0), own, rows, nothing)
    )
    return _shard(model, (own, rows, chosen))


def _write(cache_LSKTH: jax.Array, new_LSK1H: jax.Array, at_S: jax.Array) -> jax.Array:
    """Indexes every leading axis, so that XLA scatters in place and does not transpose the cache."""
    L, S, K = cache_LSKTH.shape[:3]
    layer, slot, head = jnp.ogrid[:L, :S, :K]
    return cache_LSKTH.at[layer, slot, head, at_S[None, :, None]].set(new_LSK1H[:, :, :, 0], mode="drop")


def _uniform_pair(key: jax.Array, position: jax.Array) -> jax.Array:
    """Depends on the row's key and position alone, not on its slot or chunk."""
    return jax.random.uniform(jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position), (2,))


def cache_sharding(model: Decoder, array: Any) -> jax.sharding.NamedSharding:
    """Keys and values are split over the mesh; the small arrays are replicated, for the host to read."""
    return model.layout.sharding((None, "batch", "kv_heads") if array.ndim == 5 else (), array.shape)


def _shard(model: Decoder, tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, cache_sharding(model, x)), tree)
