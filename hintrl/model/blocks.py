"""Attention in plain JAX over a list of (query block, key block) pairs. Work follows the list, not the shapes.

A query block has R rows for each key/value head: its tokens times the Q query heads that share those keys.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hintrl.support import ladder

MASKED = -1e30  # finite, so that a query that has seen no key yet has no NaN
Triple = tuple[jax.Array, jax.Array, jax.Array]
# (query blocks, key blocks) -> their keys [W, K, U, H], their values, and which row sees which key [W, R, U]
Fetch = Callable[[jax.Array, jax.Array], Triple]


class Pairs(NamedTuple):
    """Padded, with a row for each round of W pairs that are computed together."""

    query: jax.Array
    key: jax.Array
    length: jax.Array


class Round(NamedTuple):
    query_W: jax.Array
    key_W: jax.Array
    keys_WKUH: jax.Array
    values_WKUH: jax.Array
    scores_WKRU: jax.Array  # minus infinity where a key is not seen


def list_pairs(wanted: jax.Array, at_once: int) -> Pairs:
    """`wanted` has a row for each query block and a column for each key block."""
    query, key = jnp.nonzero(wanted, size=ladder.round_up(wanted.size, at_once))
    return Pairs(query.reshape(-1, at_once), key.reshape(-1, at_once), wanted.sum())


def attend(q_NKRH: jax.Array, pairs: Pairs, fetch: Fetch) -> tuple[jax.Array, jax.Array]:
    """The output, and the log of each softmax's normaliser. A query that sees nothing gets zeros."""

    def add(now: Round, so_far: Triple) -> Triple:
        (out, mass, peak), at = so_far, now.query_W
        higher = peak.at[at].max(now.scores_WKRU.max(-1))
        shrink, weights = jnp.exp(peak[at] - higher[at]), jnp.exp(now.scores_WKRU - higher[at][..., None])
        # A query block may come several times in a round: it shrinks once, and gains each time.
        out, mass = out.at[at].set(out[at] * shrink[..., None]), mass.at[at].set(mass[at] * shrink)
        return (
            _add_at(out, at, _product("wkru,wkuh->wkrh", weights, now.values_WKUH)),
            mass.at[at].add(weights.sum(-1)),
            higher,
        )

    zeros = jnp.zeros(q_NKRH.shape[:-1])
    out, mass, peak = _each_round(q_NKRH, pairs, fetch, add, (jnp.zeros(q_NKRH.shape), zeros, zeros + MASKED))
    mass = jnp.where(mass > 0, mass, 1)
    return (out / mass[..., None]).astype(q_NKRH.dtype), peak + jnp.log(mass)


def attend_backward(
    q_NKRH: jax.Array, pairs: Pairs, fetch: Fetch, out: jax.Array, log_mass: jax.Array, d_out: jax.Array, U: int
) -> Triple:
    """Gradients of the queries, keys and values, where there are as many blocks of each (arXiv 2205.14135)."""
    N, K, _, H = q_NKRH.shape
    mean_d_weight = (d_out.astype(jnp.float32) * out).sum(-1)
    q_NKHR, d_out_NKHR = q_NKRH.mT, d_out.mT  # so that no round has to transpose

    def add(now: Round, so_far: Triple) -> Triple:
        (d_q, d_keys, d_values), at = so_far, now.query_W
        weights = jnp.exp(now.scores_WKRU - log_mass[at][..., None])
        d_weights = _product("wkrh,wkuh->wkru", d_out[at], now.values_WKUH)
        d_scores = (weights * (d_weights - mean_d_weight[at][..., None]) * H**-0.5).astype(out.dtype)
        return (
            _add_at(d_q, at, _product("wkru,wkuh->wkrh", d_scores, now.keys_WKUH)),
            _add_at(d_keys, now.key_W, _product("wkhr,wkru->wkhu", q_NKHR[at], d_scores)),
            _add_at(d_values, now.key_W, _product("wkhr,wkru->wkhu", d_out_NKHR[at], weights.astype(out.dtype))),
        )

    zeros = jnp.zeros(q_NKRH.shape), jnp.zeros((N, K, H, U)), jnp.zeros((N, K, H, U))
    d_q, d_keys, d_values = (x.astype(out.dtype) for x in _each_round(q_NKRH, pairs, fetch, add, zeros))
    return d_q, d_keys.mT, d_values.mT


def _each_round(
    q_NKRH: jax.Array, pairs: Pairs, fetch: Fetch, add: Callable[[Round, Triple], Triple], start: Triple
) -> Triple:
    W = pairs.query.shape[1]

    def step(number: jax.Array, so_far: Triple) -> Triple:
        query_W, key_W = pairs.query[number], pairs.key[number]
        keys, values, visible_WRU = fetch(query_W, key_W)
        listed_W = number * W + jnp.arange(W) < pairs.length
        scores = _product("wkrh,wkuh->wkru", q_NKRH[query_W], keys) * q_NKRH.shape[-1] ** -0.5
        scores = jnp.where((visible_WRU & listed_W[:, None, None])[:, None], scores, -jnp.inf)
        return add(Round(query_W, key_W, keys, values, scores), so_far)

    return jax.lax.fori_loop(0, -(-pairs.length // W), step, start)


def _add_at(x_N: jax.Array, at_W: jax.Array, y_W: jax.Array) -> jax.Array:
    """`x.at[at].add(y)`, in the form that XLA would otherwise copy `y` into."""
    axes = jax.lax.ScatterDimensionNumbers(tuple(range(1, x_N.ndim + 1)), (), (0,))
    return jax.lax.scatter_add(x_N, at_W[:, None], y_W[:, None], axes)


def _product(formula: str, first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.einsum(formula, first.astype(second.dtype), second, preferred_element_type=jnp.float32)
