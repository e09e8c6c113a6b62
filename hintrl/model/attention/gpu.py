"""The kernels of any GPU: cuDNN's causal attention in the update, and over the KV cache a padded list of pages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from hintrl.model.attention import plain
from hintrl.model.attention.blocks import Pairs, Rounds, list_pairs
from hintrl.model.attention.interface import RESIDUALS, Blocks, Footprint, Heads, PackedKernel, Span
from hintrl.support import buckets

GRID_PER_TOKEN = 6  # the rows are gathered into so many places for each token of the buffer
SHORTEST_GRID_ROW = 512
FEWEST_PAGES_PER_BLOCK = 4
NOWHERE = np.iinfo(np.int32).max  # an index that reads zeros, and takes no gradient


class Grid(NamedTuple):
    """A buffer's rows, each with its prompt before it, as R rows of U places."""

    source_RU: Any  # the token of the buffer that each place holds
    lengths_R: Any
    place_T: Any  # where each token's output is, in the flattened grid


@dataclass(frozen=True)
class Cudnn(PackedKernel):
    """cuDNN skips what lies beyond a row's length or ahead of a query, but cannot share a prompt."""

    implementation: str = "cudnn"  # off a GPU, xla stands in for it

    def holds(self, size: int, footprint: Footprint) -> bool:
        return footprint.rows <= _grid_shape(size, footprint.longest)[0]

    def gathered_tokens(self, size: int) -> int:
        return GRID_PER_TOKEN * size

    def lay_out(self, size: int, spans_by_shard: Sequence[Sequence[Span]]) -> Grid:
        lengths = [span.length for spans in spans_by_shard for span in spans]
        rows, length = _grid_shape(size, max(lengths, default=1))
        shards = len(spans_by_shard)
        grid = Grid(
            source_RU=np.full((shards, rows, length), NOWHERE, np.int32),
            lengths_R=np.ones((shards, rows), np.int32),  # an empty row has one token of zeros
            place_T=np.full((shards, size), NOWHERE, np.int32),
        )
        for shard, spans in enumerate(spans_by_shard):
            for row, span in enumerate(spans):
                grid.source_RU[shard, row, : span.length] = span.places
                grid.lengths_R[shard, row] = span.length
                span.write(grid.place_T[shard], row * length + np.arange(span.length))
        return grid

    def attend(self, q_TKQH: jax.Array, k_TKH: jax.Array, v_TKH: jax.Array, plan: Grid, window: int) -> jax.Array:
        T, K, Q, H = q_TKQH.shape
        out_RUNH = jax.nn.dot_product_attention(
            _gather(q_TKQH.reshape(T, K * Q, H), plan.source_RU),
            _gather(k_TKH, plan.source_RU),
            _gather(v_TKH, plan.source_RU),
            is_causal=True,
            query_seq_lengths=plan.lengths_R,
            key_value_seq_lengths=plan.lengths_R,
            local_window_size=(window - 1, 0) if 0 < window < plan.source_RU.shape[1] else None,
            implementation=self.implementation,  # type: ignore[call-overload]
        )
        return checkpoint_name(_gather(out_RUNH.reshape(-1, K, Q, H), plan.place_T), RESIDUALS)


def _grid_shape(size: int, longest: int) -> tuple[int, int]:
    """Its rows and their length. Each length costs a compilation."""
    length = min(buckets.doubled(SHORTEST_GRID_ROW, longest), size)
    return GRID_PER_TOKEN * size // length, length


def _gather(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take(x, index, axis=0, mode="fill", fill_value=0)


@dataclass(frozen=True)
class PageList(plain.PlainPaged):
    """It reads a padded list of (block, page) pairs, whose length the host picks from a few buckets.

    A GPU reads the condition of any other loop back to the host, in each of its rounds and in every layer.
    """

    keys_at_once: int = 2**27
    listed: int = 0  # the list's length; 0 has room for every page of every table

    def sized_for(self, blocks: int, pages: int) -> Self:
        return replace(self, listed=buckets.doubled(FEWEST_PAGES_PER_BLOCK * blocks, pages))

    def plan(self, blocks: Blocks, heads: Heads, page_tokens: int, window: int) -> plain.Reads:
        N, T = blocks.positions_NT.shape
        wanted_NM = plain.pages_wanted(blocks, page_tokens, window)
        most_pages = buckets.ceil_div(window, page_tokens) + 1 if window else wanted_NM.shape[1]
        length = min(self.listed or wanted_NM.size, N * most_pages)
        at_once = self.pages_at_once(heads, page_tokens) if T == 1 else FEWEST_PAGES_PER_BLOCK * N
        return plain.Reads(blocks, _in_equal_rounds(wanted_NM, length, at_once))

    def attend(self, q_NTKQH: jax.Array, pool: jax.Array, plan: plain.Reads, window: int) -> jax.Array:
        # A CUDA graph captures no loop, which matters to the small kernels of decoding.
        rounds = Rounds.UNROLLED if q_NTKQH.shape[1] == 1 else Rounds.ALL
        return plain.attend_to_pages(q_NTKQH, pool, plan, window, rounds)


def _in_equal_rounds(wanted_NM: jax.Array, length: int, most_at_once: int) -> Pairs:
    rounds = buckets.ceil_div(length, most_at_once)
    return list_pairs(wanted_NM, buckets.ceil_div(length, rounds), length)
