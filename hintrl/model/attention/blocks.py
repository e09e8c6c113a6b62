"""Attention in plain JAX over a list of (query block, key block) pairs. Work follows the list, not the shapes.

A query block has R rows for each key/value head: its tokens times the Q query heads that share those keys.
The softmax is kept as a running one, as in FlashAttention (arXiv 2205.14135).
"""

import enum
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from hintrl.model.fusion import computed_once
from hintrl.support import buckets

MASKED = -1e30  # finite, so that a query that has seen no key yet has no NaN
Sums = TypeVar("Sums")


class Pairs(NamedTuple):
    """The list, padded, with a row for each round of W pairs that are computed together."""

    query: jax.Array
    key: jax.Array
    length: jax.Array


class Rounds(enum.Enum):
    """Which of a list's rounds are computed."""

    NEEDED = enum.auto()  # those that hold any pair, in a loop whose length the compiler does not know
    ALL = enum.auto()
    UNROLLED = enum.auto()  # all, with no loop


class Fetched(NamedTuple):
    keys_WKUH: jax.Array
    values_WKUH: jax.Array
    visible_WRU: jax.Array


Fetch = Callable[[jax.Array, jax.Array], Fetched]  # from a round's query blocks and its key blocks


class Round(NamedTuple):
    query_W: jax.Array
    key_W: jax.Array
    keys_WKUH: jax.Array
    values_WKUH: jax.Array
    scores_WKRU: jax.Array  # minus infinity where a key is not seen


class Softmax(NamedTuple):
    """Sums over the keys so far, with each key weighted by exp(its score - peak)."""

    values_NKRH: jax.Array
    mass_NKR: jax.Array
    peak_NKR: jax.Array


class Attended(NamedTuple):
    out_NKRH: jax.Array
    log_mass_NKR: jax.Array  # the log of each softmax's normaliser


class Gradients(NamedTuple):
    queries_NKRH: jax.Array
    keys_NKHU: jax.Array
    values_NKHU: jax.Array


def list_pairs(wanted: jax.Array, at_once: int, most: int = 0) -> Pairs:
    """The true entries of `wanted`, which has a row for each query block and a column for each key block.

    `most` is a known bound on their number.
    """
    query, key = jnp.nonzero(wanted, size=buckets.round_up(most or wanted.size, at_once))
    return Pairs(query.reshape(-1, at_once), key.reshape(-1, at_once), wanted.sum())


def attend(q_NKRH: jax.Array, pairs: Pairs, fetch: Fetch, rounds: Rounds = Rounds.NEEDED) -> Attended:
    """Attention over the listed pairs. A query that sees nothing gets zeros."""

    def add(now: Round, so_far: Softmax) -> Softmax:
        at = now.query_W
        peak_NKR = so_far.peak_NKR.at[at].max(now.scores_WKRU.max(-1))
        weights_WKRU = computed_once(jnp.exp, now.scores_WKRU - peak_NKR[at][..., None])
        # A query block may come several times in a round: it shrinks once, and gains each time.
        shrink_WKR = jnp.exp(so_far.peak_NKR[at] - peak_NKR[at])
        values_NKRH = so_far.values_NKRH.at[at].set(so_far.values_NKRH[at] * shrink_WKR[..., None])
        mass_NKR = so_far.mass_NKR.at[at].set(so_far.mass_NKR[at] * shrink_WKR)
        values_NKRH = _add_at(values_NKRH, at, _matmul("wkru,wkuh->wkrh", weights_WKRU, now.values_WKUH))
        mass_NKR = mass_NKR.at[at].add(weights_WKRU.sum(-1))
        return Softmax(values_NKRH, mass_NKR, peak_NKR)

    rows = q_NKRH.shape[:-1]
    nothing = Softmax(jnp.zeros(q_NKRH.shape), jnp.zeros(rows), jnp.full(rows, MASKED, jnp.float32))
    sums = _each_round(q_NKRH, pairs, fetch, add, nothing, rounds)
    mass_NKR = jnp.where(sums.mass_NKR > 0, sums.mass_NKR, 1)
    out_NKRH = sums.values_NKRH / mass_NKR[..., None]
    return Attended(out_NKRH.astype(q_NKRH.dtype), sums.peak_NKR + jnp.log(mass_NKR))


def joined(first: Attended, second: Attended) -> jax.Array:
    """The output over two sets of keys: the two outputs, weighted by their normalisers."""
    share_NKR1 = jax.nn.sigmoid(first.log_mass_NKR - second.log_mass_NKR)[..., None]
    out_NKRH = share_NKR1 * first.out_NKRH + (1 - share_NKR1) * second.out_NKRH
    return out_NKRH.astype(first.out_NKRH.dtype)


def attend_backward(
    q_NKRH: jax.Array, pairs: Pairs, fetch: Fetch, attended: Attended, d_out_NKRH: jax.Array, U: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gradients of the queries, the keys and the values, where there are as many blocks of each."""
    N, K, _, H = q_NKRH.shape
    dtype = q_NKRH.dtype
    mean_d_weight_NKR = (d_out_NKRH.astype(jnp.float32) * attended.out_NKRH).sum(-1)
    # Transposed once, so that no round has to.
    q_NKHR = q_NKRH.mT
    d_out_NKHR = d_out_NKRH.mT

    def add(now: Round, so_far: Gradients) -> Gradients:
        at = now.query_W
        weights_WKRU = computed_once(jnp.exp, now.scores_WKRU - attended.log_mass_NKR[at][..., None])
        d_weights_WKRU = _matmul("wkrh,wkuh->wkru", d_out_NKRH[at], now.values_WKUH)
        d_scores_WKRU = weights_WKRU * (d_weights_WKRU - mean_d_weight_NKR[at][..., None]) * H**-0.5
        d_queries_WKRH = _matmul("wkru,wkuh->wkrh", d_scores_WKRU, now.keys_WKUH)
        d_keys_WKHU = _matmul("wkhr,wkru->wkhu", q_NKHR[at], d_scores_WKRU.astype(dtype))
        d_values_WKHU = _matmul("wkhr,wkru->wkhu", d_out_NKHR[at], weights_WKRU.astype(dtype))
        return Gradients(
            _add_at(so_far.queries_NKRH, at, d_queries_WKRH),
            _add_at(so_far.keys_NKHU, now.key_W, d_keys_WKHU),
            _add_at(so_far.values_NKHU, now.key_W, d_values_WKHU),
        )

    nothing = Gradients(jnp.zeros(q_NKRH.shape), jnp.zeros((N, K, H, U)), jnp.zeros((N, K, H, U)))
    found = _each_round(q_NKRH, pairs, fetch, add, nothing)
    return found.queries_NKRH.astype(dtype), found.keys_NKHU.mT.astype(dtype), found.values_NKHU.mT.astype(dtype)


def _each_round(
    q_NKRH: jax.Array,
    pairs: Pairs,
    fetch: Fetch,
    add: Callable[[Round, Sums], Sums],
    start: Sums,
    rounds: Rounds = Rounds.NEEDED,
) -> Sums:
    most_rounds, W = pairs.query.shape

    def step(number: jax.Array | int, so_far: Sums) -> Sums:
        query_W = pairs.query[number]
        key_W = pairs.key[number]
        fetched = fetch(query_W, key_W)
        listed_W = number * W + jnp.arange(W) < pairs.length
        bias_WRU = computed_once(_as_bias, fetched.visible_WRU & listed_W[:, None, None])
        scores_WKRU = _matmul("wkrh,wkuh->wkru", q_NKRH[query_W], fetched.keys_WKUH) * q_NKRH.shape[-1] ** -0.5
        scores_WKRU += bias_WRU[:, None]
        return add(Round(query_W, key_W, fetched.keys_WKUH, fetched.values_WKUH, scores_WKRU), so_far)

    if most_rounds == 1:
        return step(0, start)
    if rounds is Rounds.NEEDED:
        return jax.lax.fori_loop(0, buckets.ceil_div(pairs.length, W), step, start)
    return jax.lax.fori_loop(0, most_rounds, step, start, unroll=rounds is Rounds.UNROLLED)


def _as_bias(visible: jax.Array) -> jax.Array:
    return jnp.where(visible, jnp.float32(0), -jnp.inf)


def _add_at(x_N: jax.Array, at_W: jax.Array, y_W: jax.Array) -> jax.Array:
    """`x.at[at].add(y)`, in the form that XLA would otherwise copy `y` into."""
    axes = jax.lax.ScatterDimensionNumbers(tuple(range(1, x_N.ndim + 1)), (), (0,))
    return jax.lax.scatter_add(x_N, at_W[:, None], y_W[:, None], axes)


def _matmul(formula: str, first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.einsum(formula, first.astype(second.dtype), second, preferred_element_type=jnp.float32)
