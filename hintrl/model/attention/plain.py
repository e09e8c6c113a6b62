"""Kernels in plain JAX, over the blocks that hold anything visible. A CPU runs them, and any device can."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.model.attention import blocks
from hintrl.model.attention.blocks import Attended, Fetch, Fetched, Pairs, Rounds
from hintrl.model.attention.interface import RESIDUALS, Blocks, Heads, PackedKernel, PagedKernel, Span
from hintrl.model.matmul import kept_as_bits
from hintrl.support import buckets

NEIGHBOURS = 8  # rows that read the pages they share together


class Sight(NamedTuple):
    """What each token of a buffer sees: from `own_start` to itself, and from `prompt_start` up to `prompt_end`."""

    own_start: Any
    prompt_start: Any
    prompt_end: Any

    def sees(self, query: jax.Array, key: jax.Array) -> jax.Array:
        """Whether the tokens at `query`, whose sight this is, see those at `key`."""
        in_row = (self.own_start <= key) & (key <= query)
        in_prompt = (self.prompt_start <= key) & (key < self.prompt_end)
        return in_row | in_prompt

    def within(self, window: int) -> "Sight":
        """A row continues its prompt, so what the row leaves of the window reaches back from the prompt's end."""
        query = jnp.arange(len(self.own_start))
        left = window - (query - self.own_start + 1)
        prompt_start = jnp.clip(self.prompt_end - left, self.prompt_start, self.prompt_end)
        return Sight(jnp.maximum(self.own_start, query - window + 1), prompt_start, self.prompt_end)


@dataclass(frozen=True)
class PlainPacked(PackedKernel):
    """The defaults suit a CPU, which wants a round to stay in its cache."""

    block: int = 64
    pairs_at_once: int = 4

    def lay_out(self, size: int, spans_by_shard: Sequence[Sequence[Span]]) -> Sight:
        shape = len(spans_by_shard), buckets.round_up(size, min(self.block, size))
        itself = np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)  # is all that padding sees
        sight = Sight(itself.copy(), np.zeros(shape, np.int32), np.zeros(shape, np.int32))
        for shard, spans in enumerate(spans_by_shard):
            for prompt, own in spans:
                sight.own_start[shard, prompt.start : prompt.stop] = prompt.start
                sight.own_start[shard, own.start : own.stop] = own.start
                sight.prompt_start[shard, own.start : own.stop] = prompt.start
                sight.prompt_end[shard, own.start : own.stop] = prompt.stop
        return sight

    def plan(self, places: Sight, window: int) -> tuple[Sight, Pairs]:
        sight = places.within(window) if window else places
        size = len(sight.own_start)
        block = min(self.block, size)
        query_T1 = jnp.arange(size)[:, None]
        first_N = jnp.arange(0, size, block)
        own_start_T1, prompt_start_T1, prompt_end_T1 = (x[:, None] for x in sight)
        in_row_TN = (own_start_T1 < first_N + block) & (first_N <= query_T1)
        in_prompt_TN = jnp.maximum(prompt_start_T1, first_N) < jnp.minimum(prompt_end_T1, first_N + block)
        wanted_NN = (in_row_TN | in_prompt_TN).reshape(len(first_N), block, -1).any(1)
        return sight, blocks.list_pairs(wanted_NN, min(self.pairs_at_once, wanted_NN.size))

    def attend(self, q_TKQH: jax.Array, k_TKH: jax.Array, v_TKH: jax.Array, plan: Any, window: int) -> jax.Array:
        T, K, Q, H = q_TKQH.shape
        block = min(self.block, T)

        def in_blocks(x_TKQH: jax.Array) -> jax.Array:
            padded = jnp.pad(x_TKQH, [(0, -T % block), (0, 0), (0, 0), (0, 0)])
            by_head = padded.reshape(-1, block, *padded.shape[1:]).swapaxes(1, 2)
            return by_head.reshape(len(by_head), K, -1, H)

        out_NKRH = _attend_blocks(in_blocks(q_TKQH), in_blocks(k_TKH[:, :, None]), in_blocks(v_TKH[:, :, None]), *plan)
        return out_NKRH.reshape(-1, K, block, Q, H).swapaxes(1, 2).reshape(-1, K, Q, H)[:T]


@jax.custom_vjp
def _attend_blocks(q: jax.Array, k: jax.Array, v: jax.Array, sight: Sight, pairs: Pairs) -> jax.Array:
    """Attention over the listed blocks.

    It has a gradient of its own, since JAX cannot differentiate a loop whose length is not fixed.
    """
    return _forward(q, k, v, sight, pairs)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, sight: Sight, pairs: Pairs) -> tuple[jax.Array, Any]:
    attended = blocks.attend(q, pairs, _fetch_blocks(q, k, v, sight))
    attended = Attended(*(kept_as_bits(RESIDUALS, x) for x in attended))
    return attended.out_NKRH, (q, k, v, sight, pairs, attended)


def _backward(kept: Any, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, sight, pairs, attended = kept
    gradients = blocks.attend_backward(q, pairs, _fetch_blocks(q, k, v, sight), attended, d_out, k.shape[2])
    return *gradients, None, None


_attend_blocks.defvjp(_forward, _backward)


def _fetch_blocks(q_NKRH: jax.Array, k_NKUH: jax.Array, v_NKUH: jax.Array, sight: Sight) -> Fetch:
    N, _, R, _ = q_NKRH.shape
    U = k_NKUH.shape[2]

    def for_each_head(x_T: jax.Array) -> jax.Array:
        return jnp.repeat(x_T, R // U).reshape(N, R, 1)

    query_NR1 = for_each_head(jnp.arange(N * U))
    sight_NR1 = Sight(*map(for_each_head, sight))

    def fetch(query_W: jax.Array, key_W: jax.Array) -> Fetched:
        sight_WR1 = Sight(*(x[query_W] for x in sight_NR1))
        key_W1U = key_W[:, None, None] * U + jnp.arange(U)
        return Fetched(k_NKUH[key_W], v_NKUH[key_W], sight_WR1.sees(query_NR1[query_W], key_W1U))

    return fetch


class Reads(NamedTuple):
    blocks: Blocks
    alone: Pairs  # (a block, the number of a page in its table)
    together: Pairs | None = None  # (a group of neighbours, the first of them that has the page times M + its number)


@dataclass(frozen=True)
class PlainPaged(PagedKernel):
    """A page is [K, U, 2 H], with each key beside its value."""

    keys_at_once: int = 200_000  # numbers in the keys of one round. The default stays in a CPU's cache

    def page_shape(self, heads: Heads, page_tokens: int) -> tuple[int, ...]:
        return heads.kv, page_tokens, 2 * heads.width

    def write(self, pool: jax.Array, k_NTKH: jax.Array, v_NTKH: jax.Array, blocks: Blocks) -> jax.Array:
        P, K, U, _ = pool.shape
        page_N, place_N = blocks.written_at(P, U)
        new_NKTH = jnp.concatenate([k_NTKH, v_NTKH], axis=-1).swapaxes(1, 2).view(pool.dtype)
        if k_NTKH.shape[1] == U:
            return pool.at[page_N].set(new_NKTH, mode="drop")
        # Every leading axis is indexed, so that XLA scatters in place and does not transpose the pool.
        return pool.at[page_N[:, None], jnp.arange(K), place_N[:, None]].set(new_NKTH[:, :, 0], mode="drop")

    def plan(self, blocks: Blocks, heads: Heads, page_tokens: int, window: int) -> Reads:
        N, T = blocks.positions_NT.shape
        wanted_NM = pages_wanted(blocks, page_tokens, window)
        at_once = self.pages_at_once(heads, page_tokens)
        if T > 1:
            return Reads(blocks, _listed(wanted_NM, min(at_once // 2, 4 * N)))
        at_once = min(at_once, N)  # so that a round is seldom mostly padding
        # A second loop nearly doubles the time to compile, and saves little for a single group.
        if window or N % NEIGHBOURS or N == NEIGHBOURS or wanted_NM.shape[1] <= 2:
            return Reads(blocks, _listed(wanted_NM, at_once))
        shared_NM, first_NM = _shared_by_neighbours(blocks.table_NM, wanted_NM)
        together = _listed((shared_NM & first_NM).reshape(N // NEIGHBOURS, -1), at_once // 2)
        return Reads(blocks, _listed(wanted_NM & ~shared_NM, at_once), together)

    def pages_at_once(self, heads: Heads, page_tokens: int) -> int:
        return max(self.keys_at_once // (page_tokens * heads.kv * heads.width), 1)

    def attend(self, q_NTKQH: jax.Array, pool: jax.Array, plan: Reads, window: int) -> jax.Array:
        return attend_to_pages(q_NTKQH, pool, plan, window, Rounds.NEEDED)


def attend_to_pages(q_NTKQH: jax.Array, pool: jax.Array, reads: Reads, window: int, rounds: Rounds) -> jax.Array:
    N, T, K, Q, H = q_NTKQH.shape
    q_NKRH = q_NTKQH.swapaxes(1, 2).reshape(N, K, T * Q, H)
    alone = _read_alone(q_NKRH, pool, reads, window, rounds)
    out_NKRH = blocks.joined(alone, _read_together(q_NKRH, pool, reads)) if reads.together else alone.out_NKRH
    return out_NKRH.reshape(N, K, T, Q, H).swapaxes(1, 2)


def pages_wanted(given: Blocks, page_tokens: int, window: int) -> jax.Array:
    """[N, M]: whether a block sees any token in that page of its table."""
    first_M = jnp.arange(given.table_NM.shape[1]) * page_tokens
    wanted_NM = first_M <= given.positions_NT.max(-1, keepdims=True)
    if window:
        oldest_N1 = given.positions_NT[:, :1] - window + 1
        wanted_NM &= first_M + page_tokens > oldest_N1
    return wanted_NM


def _read_alone(q_NKRH: jax.Array, pool: jax.Array, reads: Reads, window: int, rounds: Rounds) -> Attended:
    """Attention of each block over the pages that are listed for it."""
    positions_NT, table_NM = reads.blocks
    U = pool.shape[2]
    positions_NR1 = jnp.repeat(positions_NT, q_NKRH.shape[2] // positions_NT.shape[1], axis=1)[..., None]

    def fetch(block_W: jax.Array, number_W: jax.Array) -> Fetched:
        behind_WRU = positions_NR1[block_W] - (number_W[:, None, None] * U + jnp.arange(U))
        visible_WRU = behind_WRU >= 0
        if window:
            visible_WRU &= behind_WRU < window
        return _fetch_pages(pool, table_NM[block_W, number_W], q_NKRH.dtype, visible_WRU)

    return blocks.attend(q_NKRH, reads.alone, fetch, rounds)


def _read_together(q_NKQH: jax.Array, pool: jax.Array, reads: Reads) -> Attended:
    """Attention of decoding rows over the pages that they share with their neighbours, each of which is read once."""
    assert reads.together
    positions_N1, table_NM = reads.blocks
    N, K, Q, H = q_NKQH.shape

    def fetch(group_W: jax.Array, listed_W: jax.Array) -> Fetched:
        first_W, number_W = divmod(listed_W, table_NM.shape[1])
        page_W = table_NM[group_W * NEIGHBOURS + first_W, number_W]
        row_WG = group_W[:, None] * NEIGHBOURS + jnp.arange(NEIGHBOURS)
        has_page_WG = table_NM[row_WG, number_W[:, None]] == page_W[:, None]
        has_reached_WG = number_W[:, None] * pool.shape[2] <= positions_N1[row_WG, 0]
        # A page that rows share is full, so each of them sees all of it.
        visible_WR1 = jnp.repeat(has_page_WG & has_reached_WG, Q, axis=1)[..., None]
        return _fetch_pages(pool, page_W, q_NKQH.dtype, visible_WR1)

    def by_row(x: jax.Array) -> jax.Array:
        rest = x.shape[3:]
        return x.reshape(-1, K, NEIGHBOURS, Q, *rest).swapaxes(1, 2).reshape(N, K, Q, *rest)

    grouped = q_NKQH.reshape(-1, NEIGHBOURS, K, Q, H).swapaxes(1, 2).reshape(-1, K, NEIGHBOURS * Q, H)
    return Attended(*map(by_row, blocks.attend(grouped, reads.together, fetch)))


def _shared_by_neighbours(table_NM: jax.Array, wanted_NM: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which wanted pages a neighbour wants too, and whether this row is the first of those that do."""
    pages = jnp.where(wanted_NM, table_NM, -1).reshape(-1, NEIGHBOURS, table_NM.shape[1])
    same = (pages[:, :, None] == pages[:, None, :]) & (pages >= 0)[:, :, None]
    shared = same.sum(2) > 1
    first = same.argmax(2) == jnp.arange(NEIGHBOURS)[:, None]
    return shared.reshape(table_NM.shape), first.reshape(table_NM.shape)


def _listed(wanted: jax.Array, at_once: int) -> Pairs:
    return blocks.list_pairs(wanted, max(at_once, 1))


def _fetch_pages(pool: jax.Array, page_W: jax.Array, dtype: Any, visible_WRU: jax.Array) -> Fetched:
    H = pool.shape[-1] // 2
    return Fetched(pool[page_W, :, :, :H].view(dtype), pool[page_W, :, :, H:].view(dtype), visible_WRU)
