"""A fused paged attention kernel for Hopper GPUs, in Mosaic GPU. It reads the KV cache's pages where they lie.

One program takes a tile of queries and a range of one row's pages. In decoding, the tile is the query heads of one
token, and a long row is split among programs, as in Flash-Decoding. In prefill, it is one query head of each token of
a page.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from hintrl.model.attention.blocks import MASKED, Softmax
from hintrl.model.attention.interface import Blocks, Heads
from hintrl.model.attention.plain import PlainPaged
from hintrl.support import buckets

TILE_ROWS = 64  # of a tensor core's matmul
COPIED_ROWS = 8  # shared memory is laid out, and copied, in pieces of so many rows of so many bytes
COPIED_BYTES = 128
HEAD_WIDTHS = 64, 128, 256
MOST_SPLITS = 16
STAGED_BYTES = 2**17  # of keys and values. A program has 227 KiB of shared memory in all


class Splits(NamedTuple):
    """The pages that each program reads: those from `first_NS` up to `end_NS` in its block's table."""

    position_N: jax.Array  # of each block's first token
    table_NM: jax.Array
    first_NS: jax.Array
    end_NS: jax.Array


class Shared(NamedTuple):
    """A program's shared memory. Keys and values have a place for each page that may be under way."""

    queries_RH: Any  # and then the output
    keys_PUH: Any
    values_PUH: Any
    weights_RU: Any
    log_mass_R: Any
    queries_arrived: Any
    page_arrived_P: Any


@dataclass(frozen=True)
class FusedPaged(PlainPaged):
    """Its pages are those of the plain kernel."""

    split_pages: int = 16  # that one program of decoding reads. A row beyond MOST_SPLITS of these gets longer splits
    stages: int = 2  # pages that are copied ahead

    @staticmethod
    def takes(heads: Heads) -> bool:
        return heads.width in HEAD_WIDTHS and heads.queries_per_kv <= TILE_ROWS

    def pages_at_once(self, heads: Heads, page_tokens: int) -> int:
        return 0

    def plan(self, blocks: Blocks, heads: Heads, page_tokens: int, window: int) -> Any:
        T = blocks.positions_NT.shape[1]
        position_N = blocks.positions_NT[:, 0]
        most_pages = blocks.table_NM.shape[1]
        first_N = jnp.zeros_like(position_N)
        if window:
            first_N = jnp.maximum(position_N - window + 1, 0) // page_tokens
            most_pages = min(most_pages, buckets.ceil_div(window, page_tokens) + 1)
        end_N = position_N // page_tokens + 1  # 0 for padding

        splits = min(buckets.ceil_div(most_pages, self.split_pages), MOST_SPLITS) if T == 1 else 1
        pages_each = buckets.ceil_div(most_pages, splits)
        first_NS = first_N[:, None] + pages_each * jnp.arange(splits)
        return Splits(position_N, blocks.table_NM, first_NS, jnp.minimum(first_NS + pages_each, end_N[:, None]))

    def attend(self, q_NTKQH: jax.Array, pool: jax.Array, plan: Any, window: int) -> jax.Array:
        _, T, _, Q, _ = q_NTKQH.shape
        pool = pool.view(q_NTKQH.dtype)
        if T > 1:
            out_NKQTH = self._attend_tiles(q_NTKQH.transpose(0, 2, 3, 1, 4), pool, plan, window, is_prefill=True)
            return out_NKQTH.transpose(0, 3, 1, 2, 4)
        q_NK1RH = jnp.pad(q_NTKQH.swapaxes(1, 2), [(0, 0), (0, 0), (0, 0), (0, -Q % COPIED_ROWS), (0, 0)])
        return self._attend_tiles(q_NK1RH, pool, plan, window, is_prefill=False)[:, :, :, :Q].swapaxes(1, 2)

    def _attend_tiles(
        self, q_NKGRH: jax.Array, pool: jax.Array, splits: Splits, window: int, is_prefill: bool
    ) -> jax.Array:
        """The output for G tiles of R queries on each key/value head."""
        N, K, G, R, H = q_NKGRH.shape
        S = splits.first_NS.shape[1]
        U = pool.shape[2]
        stages = min(self.stages, STAGED_BYTES // (2 * U * H * pool.dtype.itemsize))
        call = plgpu.kernel(
            functools.partial(_program, G, window, is_prefill),
            out_type=(
                jax.ShapeDtypeStruct((N, S, K * G, R, H), q_NKGRH.dtype),
                jax.ShapeDtypeStruct((N, S, K * G, TILE_ROWS), jnp.float32),
            ),
            scratch_types=list(_shared_memory(stages, U, H, q_NKGRH.dtype)),
            grid=(N, S, K * G),
            grid_names=("block", "split", "tile"),
            kernel_name="fused_paged_attention",
        )
        out_NSGRH, log_mass_NSGR = call(q_NKGRH.reshape(N, K * G, R, H), pool, *splits)
        return _joined(out_NSGRH, log_mass_NSGR[..., :R], splits).reshape(q_NKGRH.shape)


def _shared_memory(stages: int, U: int, H: int, dtype: Any) -> Shared:
    tiling = plgpu.TilingTransform((COPIED_ROWS, COPIED_BYTES // dtype.itemsize))

    def tiled(*shape: int) -> Any:
        return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(COPIED_BYTES)))

    return Shared(
        queries_RH=tiled(TILE_ROWS, H),
        keys_PUH=tiled(stages, U, H),
        values_PUH=tiled(stages, U, H),
        weights_RU=tiled(TILE_ROWS, U),
        log_mass_R=plgpu.SMEM((TILE_ROWS,), jnp.float32),
        queries_arrived=plgpu.Barrier(),
        page_arrived_P=plgpu.Barrier(num_arrivals=2, num_barriers=stages),
    )


def _joined(out_NSGRH: jax.Array, log_mass_NSGR: jax.Array, splits: Splits) -> jax.Array:
    """The splits' outputs, weighted by their normalisers. A split with no page has written nothing."""
    has_pages_NS11 = (splits.first_NS < splits.end_NS)[..., None, None]
    out_NSGRH = jnp.where(has_pages_NS11[..., None], out_NSGRH, 0)
    if out_NSGRH.shape[1] == 1:
        return out_NSGRH[:, 0]
    share_NSGR = jax.nn.softmax(jnp.where(has_pages_NS11, log_mass_NSGR, MASKED), axis=1)
    return (share_NSGR[..., None] * out_NSGRH).sum(1).astype(out_NSGRH.dtype)


def _program(tiles_per_head: int, window: int, is_prefill: bool, *references: Any) -> None:
    """One tile's attention over one split. The tile's rows beyond its R queries hold anything, and are not stored."""
    q_NGRH, pool, position_N, table_NM, first_NS, end_NS, out_NSGRH, log_mass_NSGR, *scratch = references
    shared = Shared(*scratch)
    R, H = q_NGRH.shape[2:]
    stages, U, _ = shared.keys_PUH.shape
    block, split, tile = map(jax.lax.axis_index, ("block", "split", "tile"))
    head = jax.lax.div(tile, tiles_per_head)
    position = position_N[block]
    first = first_NS[block, split]
    count = end_NS[block, split] - first

    def start_copy(number: jax.Array) -> None:
        @pl.when(number < count)
        def if_in_split() -> None:
            page = table_NM[block, first + number]
            stage = jax.lax.rem(number, stages)
            arrived = shared.page_arrived_P.at[stage]
            plgpu.copy_gmem_to_smem(pool.at[page, head, :, :H], shared.keys_PUH.at[stage], arrived)
            plgpu.copy_gmem_to_smem(pool.at[page, head, :, H:], shared.values_PUH.at[stage], arrived)

    def add_page(number: jax.Array, so_far: Softmax) -> Softmax:
        stage = jax.lax.rem(number, stages)
        plgpu.barrier_wait(shared.page_arrived_P.at[stage])
        scores_RU = _matmul(shared.queries_RH, shared.keys_PUH.at[stage].transpose((1, 0))) * H**-0.5
        visible_RU = _visible(position - (first + number) * U, U, window, is_prefill)
        so_far = _add_keys(so_far, jnp.where(visible_RU, scores_RU, MASKED), shared, stage)
        start_copy(number + stages)
        return so_far

    @pl.when(count > 0)
    def if_any_page() -> None:
        plgpu.copy_gmem_to_smem(q_NGRH.at[block, tile], shared.queries_RH.at[:R], shared.queries_arrived)
        for number in range(stages):
            start_copy(jnp.int32(number))
        plgpu.barrier_wait(shared.queries_arrived)
        values_RH, mass_R, peak_R = jax.lax.fori_loop(0, count, add_page, _no_keys(H))

        shared.queries_RH[...] = (values_RH / _along_rows(mass_R, H)).astype(q_NGRH.dtype)
        shared.log_mass_R[...] = peak_R + jnp.log(mass_R)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(shared.queries_RH.at[:R], out_NSGRH.at[block, split, tile])
        plgpu.copy_smem_to_gmem(shared.log_mass_R, log_mass_NSGR.at[block, split, tile])
        plgpu.wait_smem_to_gmem(0)


def _visible(first_behind: jax.Array, U: int, window: int, is_prefill: bool) -> jax.Array:
    """Which keys of a page each query sees. The page's first key is `first_behind` tokens behind the first query."""

    def index_RU(axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, (TILE_ROWS, U), axis, layout=plgpu.Layout.WGMMA)

    behind_RU = first_behind - index_RU(1)
    if is_prefill:
        behind_RU += index_RU(0)
    return (behind_RU >= 0) & (behind_RU < window) if window else behind_RU >= 0


def _no_keys(H: int) -> Softmax:
    by_row = plgpu.Layout.WGMMA.reduce(1)
    return Softmax(
        plgpu.layout_cast(jnp.zeros((TILE_ROWS, H), jnp.float32), plgpu.Layout.WGMMA),
        plgpu.layout_cast(jnp.zeros(TILE_ROWS, jnp.float32), by_row),
        plgpu.layout_cast(jnp.full(TILE_ROWS, MASKED, jnp.float32), by_row),
    )


def _add_keys(so_far: Softmax, scores_RU: jax.Array, shared: Shared, stage: jax.Array) -> Softmax:
    """The running softmax after one more page. What a query gains before its first visible key shrinks to nothing."""
    values_RH, mass_R, old_peak_R = so_far
    peak_R = jnp.maximum(old_peak_R, scores_RU.max(1))
    shrink_R = jnp.exp(old_peak_R - peak_R)
    weights_RU = jnp.exp(scores_RU - _along_rows(peak_R, scores_RU.shape[1]))
    shared.weights_RU[...] = weights_RU.astype(shared.weights_RU.dtype)  # the interpreter multiplies no registers
    plgpu.commit_smem()
    gained_RH = _matmul(shared.weights_RU, shared.values_PUH.at[stage])
    values_RH = values_RH * _along_rows(shrink_R, values_RH.shape[1]) + gained_RH
    return Softmax(values_RH, mass_R * shrink_R + weights_RU.sum(1), peak_R)


def _matmul(left: Any, right: Any) -> jax.Array:
    def accumulate(sums: Any) -> jax.Array:
        plgpu.wgmma(sums, left, right)
        return sums[...]

    return pl.run_scoped(accumulate, plgpu.ACC((TILE_ROWS, right.shape[1]), jnp.float32))


def _along_rows(x_R: jax.Array, width: int) -> jax.Array:
    return jax.lax.broadcast_in_dim(x_R, (TILE_ROWS, width), [0])
