"""The recurrence in the sampler, where each row keeps a state from one call to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model.recurrence import rule
from hintrl.model.recurrence.rule import Gates, Links, StateHeads


class States(NamedTuple):
    """One layer's cache on one shard: an entry for each slot, in float32."""

    matrix_SKQHE: Any
    recent_SKAX: Any  # the last tokens' projections, for all the convolution's taps but the newest


def decode(
    heads: StateHeads, filter_KXA: jax.Array, qkv_SKX: jax.Array, gates: Gates, states: States
) -> tuple[jax.Array, States]:
    """The output [S, K, Q, E] for one token in each entry, and the states after it."""
    taps = [*jnp.unstack(states.recent_SKAX, axis=2), qkv_SKX.astype(jnp.float32)]
    out_SKQE, matrix_SKQHE = rule.one_step(rule.convolved(heads, filter_KXA, taps, gates), states.matrix_SKQHE)
    return out_SKQE, States(matrix_SKQHE, jnp.stack(taps[1:], axis=2))


def prefill(
    heads: StateHeads,
    filter_KXA: jax.Array,
    qkv_TKX: jax.Array,
    gates: Gates,
    states: States,
    positions_NC: jax.Array,
    entry_N: jax.Array,
) -> tuple[jax.Array, States]:
    """The output [T, K, Q, E] for N pages, and the states with each row's in its entry. Position -1 is padding.

    A row's pages follow each other, from its first. So only the first page of a call can go on from a stored state.
    """
    N, C = positions_NC.shape
    stored = States(*(x[entry_N[0]] for x in states))
    goes_on = positions_NC[0, 0] > 0
    taps = _taps(qkv_TKX, stored.recent_SKAX.swapaxes(0, 1), positions_NC.ravel())

    last_N = (positions_NC >= 0).sum(-1) - 1
    links = Links(
        sees_NCC=jnp.broadcast_to(jnp.tri(C, dtype=bool), (N, C, C)),
        inherits_NCJ=jnp.broadcast_to(positions_NC[:, :1, None] > 0, (N, C, 1)),
        hands_on_NJC=jnp.arange(C) == last_N[:, None, None],
    )
    start_JKQHE = jnp.where(goes_on, stored.matrix_SKQHE, 0)[None]
    out_TKQE, after_NJKQHE = rule.in_chunks(rule.convolved(heads, filter_KXA, taps, gates), links, start_JKQHE)

    last_token_N = C * jnp.arange(N) + last_N
    recent_NKAX = jnp.stack([tap_TKX[last_token_N] for tap_TKX in taps[1:]], axis=2)
    is_continued_N = jnp.append(positions_NC[1:, 0] > 0, False)
    target_N = jnp.where((last_N >= 0) & ~is_continued_N, entry_N, len(states.matrix_SKQHE))
    return out_TKQE, States(
        states.matrix_SKQHE.at[target_N].set(after_NJKQHE[:, 0], mode="drop"),
        states.recent_SKAX.at[target_N].set(recent_NKAX, mode="drop"),
    )


def _taps(qkv_TKX: jax.Array, before_AKX: jax.Array, positions_T: jax.Array) -> list[jax.Array]:
    """The projections that each tap of the filter reads, oldest first. Before a row's start they are 0."""
    T = len(qkv_TKX)
    A = len(before_AKX)
    joined = jnp.concatenate([before_AKX, qkv_TKX.astype(jnp.float32)])
    positions_T11 = positions_T[:, None, None]
    return [jnp.where(positions_T11 >= A - tap, joined[tap : tap + T], 0) for tap in range(A + 1)]
