"""Runs the recurrence in each of attention's three views, on each device's share of the mesh."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from hintrl.model.attention.views import Cache, Packed, Paged, View, Whole, on_each_device, partitions
from hintrl.model.recurrence import cached, packed
from hintrl.model.recurrence.cached import States
from hintrl.model.recurrence.rule import Gates, StateHeads
from hintrl.parallel.layout import Layout

STATE_AXES = ("batch", None, "kv_heads")
# (filter_KXA, qkv_BTKX, the gates, the cache) -> the output [B, T, K, Q, E], and the cache after those tokens
Recur = Callable[[jax.Array, jax.Array, Gates, Cache], tuple[jax.Array, Cache]]


def recurrence_in(view: View, heads: StateHeads) -> Recur:
    """The function that each recurrent layer calls."""
    match view:
        case Whole():
            return functools.partial(_token_by_token, heads, view.mask_BT)
        case Packed():
            return _over_buffers(view, heads)
        case Paged():
            return _with_states(view, heads)


def abstract_states(layout: Layout, heads: StateHeads, shards: int, slots: int) -> States:
    """The shapes and shardings of one layer's cache. The first axis is the shard."""

    def abstract(*row_shape: int) -> jax.ShapeDtypeStruct:
        shape = shards, slots, *row_shape
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=layout.sharding(STATE_AXES, shape))

    return States(abstract(*heads.state_shape), abstract(heads.keys, heads.taps - 1, heads.channels))


def seated(layout: Layout, states: States, entry_BS: jax.Array, has_state_BS: jax.Array) -> States:
    """The state in each slot's entry, or 0. Rows that share a prompt start from the same entry."""

    def on_shard(states: States, entry_S: jax.Array, has_state_S: jax.Array) -> States:
        source_S = jnp.where(has_state_S, entry_S, len(states.matrix_SKQHE))
        return States(*(x.at[source_S].get(mode="fill", fill_value=0) for x in states))

    B, _, K, *_ = states.matrix_SKQHE.shape
    by_head, by_shard = partitions(layout, K, B)
    sharded = on_each_device(layout, jax.vmap(on_shard), (by_head, by_shard, by_shard), by_head)
    return sharded(states, entry_BS, has_state_BS)


def stored(states: States, by_slot: States) -> States:
    """The states, with each slot's in the entry of the slot's own number."""
    return jax.tree.map(lambda entries, new: entries.at[:, : new.shape[1]].set(new), states, by_slot)


def _token_by_token(
    heads: StateHeads, mask_BT: jax.Array, filter_KXA: jax.Array, qkv_BTKX: jax.Array, gates: Gates, cache: Cache
) -> tuple[jax.Array, Cache]:
    """The plain form, which the chunked one is tested against. Padding leaves a state of 0 as it is."""

    def step(states: States, token: tuple[jax.Array, Gates]) -> tuple[States, jax.Array]:
        out_BKQE, states = cached.decode(heads, filter_KXA, *token, states)
        return states, out_BKQE

    B = len(mask_BT)
    empty = States(jnp.zeros((B, *heads.state_shape)), jnp.zeros((B, heads.keys, heads.taps - 1, heads.channels)))
    qkv_BTKX = jnp.where(mask_BT[..., None, None], qkv_BTKX, 0)
    _, out_TBKQE = jax.lax.scan(step, empty, jax.tree.map(lambda x: x.swapaxes(0, 1), (qkv_BTKX, gates)))
    return out_TBKQE.swapaxes(0, 1), cache


def _over_buffers(view: Packed, heads: StateHeads) -> Recur:
    routes = jax.vmap(functools.partial(packed.route, taps=heads.taps))(view.order, view.positions_BT)
    read = _on_each_shard(view.layout, heads, len(view.positions_BT), packed.read, by_head=2, by_shard=1)
    return lambda filter_KXA, qkv_BTKX, gates, cache: (read(filter_KXA, qkv_BTKX, gates, routes), cache)


def _with_states(view: Paged, heads: StateHeads) -> Recur:
    B = len(view.positions_BNT)
    if view.entry_BN is None:
        return _on_each_shard(view.layout, heads, B, cached.decode, by_head=3, by_shard=0)
    prefill = _on_each_shard(view.layout, heads, B, cached.prefill, by_head=3, by_shard=2)
    return lambda *arguments: prefill(*arguments, view.positions_BNT, view.entry_BN)


def _on_each_shard(
    layout: Layout, heads: StateHeads, shards: int, function: Callable[..., Any], by_head: int, by_shard: int
) -> Callable[..., Any]:
    """`function(heads, filter, ...)`, mapped over the shards. So many arguments then have heads, and so many none."""
    with_heads, without_heads = partitions(layout, heads.keys, shards)

    def on_device(filter_KXA: jax.Array, *arguments: Any) -> Any:
        own_heads = heads._replace(keys=len(filter_KXA))
        return jax.vmap(functools.partial(function, own_heads, filter_KXA))(*arguments)

    inputs = PartitionSpec(*with_heads[2:]), *[with_heads] * by_head, *[without_heads] * by_shard
    return on_each_device(layout, on_device, inputs, with_heads)
