"""A TPU's kernels, both from JAX: splash attention in the update, and ragged paged attention over the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from hintrl.errors import HintRLError
from hintrl.model.attention.blocks import MASKED
from hintrl.model.attention.interface import RESIDUALS, Blocks, Footprint, Heads, PackedKernel, PagedKernel, Span
from hintrl.support import buckets

LANES = 128
MOST_KEYS = 2**16 - 1024  # both ends of a query's range share one int32
KEYS_PER_TOKEN = 1.25  # of a buffer: the rest is room for the prompts' copies
MOST_BLOCKS = 128  # along one side of splash's tables, whose entries are int8
MOST_TABLE_ENTRIES = 2**17  # of the page tables in one call, which lie in 1 MiB of scalar memory


class Ranges(NamedTuple):
    """A buffer's keys, gathered so that each row has its prompt right before it. A query then sees one range."""

    source_U: Any  # the token of the buffer that each key is from
    start_T: Any
    end_T: Any


@dataclass(frozen=True)
class Splash(PackedKernel):
    """Splash skips the blocks that no query sees, and works out its mask from the ranges, a block at a time."""

    block: int = 512
    interpret: bool = False  # off a TPU

    def holds(self, size: int, footprint: Footprint) -> bool:
        return footprint.rows == 1 or footprint.tokens <= _keys_of(size)

    def lay_out(self, size: int, spans_by_shard: Sequence[Sequence[Span]]) -> Ranges:
        block = self._block_for(size)
        shards = len(spans_by_shard)
        queries = buckets.round_up(size, block)
        ranges = Ranges(
            source_U=np.zeros((shards, buckets.round_up(_keys_of(size), block)), np.int32),
            start_T=np.zeros((shards, queries), np.int32),
            end_T=np.ones((shards, queries), np.int32),  # padding sees the first key, so that its softmax is finite
        )
        for shard, spans in enumerate(spans_by_shard):
            start = 0
            for span in spans:
                end = start + span.length
                if end > MOST_KEYS:
                    raise HintRLError(
                        f"Splash attention takes rows of up to {MOST_KEYS:,} tokens, and one has {span.length:,}. "
                        "Set model.attention=plain."
                    )
                ranges.source_U[shard, start:end] = span.places
                # A shared prompt's queries end up seeing its last copy.
                span.write(ranges.start_T[shard], np.full(span.length, start))
                span.write(ranges.end_T[shard], np.arange(start + 1, end + 1))
                start = end
        return ranges

    def plan(self, places: Ranges, window: int) -> tuple[Ranges, jax.Array]:
        """The ranges within the window, and which blocks of keys each block of queries sees."""
        if window:
            places = places._replace(start_T=jnp.maximum(places.start_T, places.end_T - window))
        block = self._block_for(len(places.start_T))
        first_N = jnp.arange(0, len(places.source_U), block)
        sees_TN = (places.start_T[:, None] < first_N + block) & (first_N < places.end_T[:, None])
        return places, sees_TN.reshape(-1, block, len(first_N)).any(1)

    def attend(self, q_TKQH: jax.Array, k_TKH: jax.Array, v_TKH: jax.Array, plan: Any, window: int) -> jax.Array:
        ranges, wanted_NN = plan
        T, _, _, H = q_TKQH.shape
        padding = len(ranges.start_T) - T
        q_KQTH = jnp.pad(q_TKQH * H**-0.5, [(0, padding), (0, 0), (0, 0), (0, 0)]).transpose(1, 2, 0, 3)
        k_KUH = k_TKH[ranges.source_U].swapaxes(0, 1)
        v_KUH = v_TKH[ranges.source_U].swapaxes(0, 1)
        out_KQTH = jax.vmap(self._kernel(ranges, wanted_NN))(q_KQTH, k_KUH, v_KUH)
        return out_KQTH.transpose(2, 0, 1, 3)[:T]

    def _kernel(self, ranges: Ranges, wanted_NN: jax.Array) -> Any:
        """JAX's public constructors take only a dense mask, or one that is known when compiling."""

        def tables(upcoming_NN: jax.Array) -> MaskInfo:
            return MaskInfo(
                data_next=upcoming_NN[None].astype(jnp.int8),
                mask_next=None,
                block_mask=wanted_NN[None].astype(jnp.int8),
                partial_mask_blocks=None,
                q_sequence=ranges.start_T << 16 | ranges.end_T,
            )

        by_query = tables(_upcoming(wanted_NN))
        by_key = tables(_upcoming(wanted_NN.T).T)
        block = len(ranges.start_T) // len(wanted_NN)
        sizes = splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_kv_compute=min(block, 512),
            block_q_dkv=block,
            block_kv_dkv=block,
            block_kv_dkv_compute=min(block, 512),
            block_q_dq=block,
            block_kv_dq=block,
        )
        return splash.SplashAttentionKernel(
            fwd_mask_info=by_query,
            dq_mask_info=by_query,
            dkv_mask_info=by_key,
            block_sizes=sizes,
            is_mqa=True,
            save_residuals=False,
            mask_value=MASKED,
            attn_logits_soft_cap=None,
            residual_checkpoint_name=RESIDUALS,
            mask_function=_in_range,
            interpret=self.interpret,
        )

    def _block_for(self, size: int) -> int:
        """A short buffer gets smaller blocks, and a long one larger. It is the same for `size` padded to that block."""
        largest_useful = buckets.doubled(LANES, size)
        smallest_allowed = buckets.doubled(LANES, buckets.ceil_div(2 * size, MOST_BLOCKS))
        return max(min(self.block, largest_useful), smallest_allowed)


def _keys_of(size: int) -> int:
    return min(int(KEYS_PER_TOKEN * size), MOST_KEYS)


def _in_range(both_ends: jax.Array, key: jax.Array) -> jax.Array:
    start = (both_ends >> 16) & 0xFFFF
    end = both_ends & 0xFFFF
    return (start <= key) & (key < end)


def _upcoming(wanted: jax.Array) -> jax.Array:
    """The column of the next wanted block for each step through the table, so that a skipped step prefetches it."""
    steps = jnp.where(wanted.ravel(), jnp.arange(wanted.size), wanted.size)
    next_wanted = jax.lax.cummin(steps, reverse=True)
    return (next_wanted % wanted.shape[1]).reshape(wanted.shape)


class Slabs(NamedTuple):
    """How heads are laid into the shapes that the ragged kernel takes.

    It wants heads that fill the lanes, so narrow ones lie side by side in one slab. A query has zeros where the other
    heads are, and so scores its own keys alone. It also wants 1, 2, 4 or a multiple of 8 slabs: the rest are zeros.
    """

    number: int
    heads_each: int
    width: int

    @classmethod
    def of(cls, kv_heads: int, head_width: int) -> "Slabs":
        heads_each = min(max(LANES // head_width, 1), kv_heads)
        needed = buckets.ceil_div(kv_heads, heads_each)
        number = buckets.next_power_of_two(needed) if needed < 8 else buckets.round_up(needed, 8)
        return cls(number, heads_each, buckets.round_up(head_width, LANES))

    def pack(self, x_KH: jax.Array) -> jax.Array:
        """[..., K, H] as [..., slabs, width]."""
        filled = _pad_axis(x_KH, -2, self.number * self.heads_each)
        side_by_side = filled.reshape(*x_KH.shape[:-2], self.number, -1)
        return _pad_axis(side_by_side, -1, self.width)

    def pack_queries(self, q_TKQH: jax.Array) -> jax.Array:
        """[T, query heads, width], with each query in the lanes of its own key."""
        T, _, Q, H = q_TKQH.shape
        q = _pad_axis(q_TKQH, 1, self.number * self.heads_each).reshape(T, self.number, self.heads_each, Q, 1, H)
        is_own = jnp.eye(self.heads_each, dtype=bool)[:, None, :, None]
        spread = jnp.where(is_own, q, 0).reshape(T, -1, self.heads_each * H)
        return _pad_axis(spread, -1, self.width)

    def unpack_outputs(self, out: jax.Array, K: int, Q: int, H: int) -> jax.Array:
        """[T, K, Q, H], from the lanes of each query's own value."""
        out = out.reshape(len(out), self.number, self.heads_each, Q, self.width)
        own = [out[:, :, head, :, head * H : (head + 1) * H] for head in range(self.heads_each)]
        return jnp.stack(own, axis=2).reshape(len(out), -1, Q, H)[:, :K]


def _pad_axis(x: jax.Array, axis: int, size: int) -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths)


@dataclass(frozen=True)
class RaggedPaged(PagedKernel):
    """A page is [U, 2 slabs, width], with keys at the even places. Each block of tokens is a sequence to the kernel.

    The kernel picks a head out of a page by a strided load, which takes only a width of 128. So wider heads each have a
    part of the page to themselves, and each is a sequence of its own. That needs no stride, in bfloat16.
    """

    queries: int = 32  # in one of its blocks. A decoding row computes them all
    keys: int = 1024
    vector_mib: int = 32  # that the kernel may use

    @staticmethod
    def takes(heads: Heads, dtype: str) -> bool:
        return heads.width <= LANES or dtype == "bfloat16"

    def tokens_read_at_once(self, page_tokens: int) -> int:
        return max(self.keys, page_tokens)

    def page_shape(self, heads: Heads, page_tokens: int) -> tuple[int, ...]:
        if _is_by_head(heads.kv, heads.width):
            return heads.kv, *self.page_shape(heads._replace(kv=1), page_tokens)
        slabs = Slabs.of(heads.kv, heads.width)
        return page_tokens, 2 * slabs.number, slabs.width

    def write(self, pool: jax.Array, k_NTKH: jax.Array, v_NTKH: jax.Array, blocks: Blocks) -> jax.Array:
        N, T, K, H = k_NTKH.shape
        if _is_by_head(K, H):
            by_head = Blocks(*_sequences_by_head(K, *blocks))
            return self.write(_pages_by_head(pool), _by_head(k_NTKH), _by_head(v_NTKH), by_head).reshape(pool.shape)
        P, U, _, _ = pool.shape
        slabs = Slabs.of(K, H)
        new = jnp.stack([slabs.pack(k_NTKH), slabs.pack(v_NTKH)], axis=3).reshape(N, T, *pool.shape[2:])
        new = new.view(pool.dtype)
        page_N, place_N = blocks.written_at(P, U)
        if T == U:
            return pool.at[page_N].set(new, mode="drop")
        return pool.at[page_N, place_N].set(new[:, 0], mode="drop")

    def plan(self, blocks: Blocks, heads: Heads, page_tokens: int, window: int) -> tuple[jax.Array, jax.Array]:
        """Each sequence's length and table. A length of 0 would corrupt its neighbours, so padding has a page."""
        T = blocks.positions_NT.shape[1]
        lengths_N = jnp.maximum(blocks.positions_NT[:, 0], 0) + T
        return lengths_N, blocks.table_NM

    def attend(self, q_NTKQH: jax.Array, pool: jax.Array, plan: Any, window: int) -> jax.Array:
        _, T, K, Q, H = q_NTKQH.shape
        if _is_by_head(K, H):
            out = self.attend(_by_head(q_NTKQH), _pages_by_head(pool), _sequences_by_head(K, *plan), window)
            return out.reshape(-1, K, T, Q, H).swapaxes(1, 2)
        lengths_N, table_NM = plan
        N, M = table_NM.shape
        calls = buckets.ceil_div(N, max(MOST_TABLE_ENTRIES // buckets.round_up(M, LANES), 1))
        rows = buckets.ceil_div(N, calls)
        shares = [slice(start, start + rows) for start in range(0, N, rows)]
        outputs = [self._call(q_NTKQH[share], pool, lengths_N[share], table_NM[share], window) for share in shares]
        return jnp.concatenate(outputs)

    def _call(
        self, q_NTKQH: jax.Array, pool: jax.Array, lengths_N: jax.Array, table_NM: jax.Array, window: int
    ) -> jax.Array:
        N, T, K, Q, H = q_NTKQH.shape
        slabs = Slabs.of(K, H)
        queries = slabs.pack_queries(q_NTKQH.reshape(N * T, K, Q, H))
        # Prefill has many queries for each read of the keys, so it gains from larger blocks than decoding is timed at.
        block = self.queries if T == 1 else max(self.queries, 32)
        out = ragged_paged_attention(
            _pad_axis(queries, 0, buckets.round_up(N * T, block)),
            pool.view(queries.dtype),
            kv_lens=lengths_N,
            page_indices=table_NM,
            cu_q_lens=jnp.arange(N + 1) * T,
            num_seqs=jnp.array([N]),
            sm_scale=H**-0.5,
            sliding_window=window or None,
            num_kv_pages_per_block=min(max(self.keys // pool.shape[1], 1), table_NM.shape[1]),
            num_queries_per_block=block,
            vmem_limit_bytes=self.vector_mib * 2**20,
        )
        return slabs.unpack_outputs(out[: N * T], K, Q, H).reshape(q_NTKQH.shape)


def _is_by_head(kv_heads: int, width: int) -> bool:
    return kv_heads > 1 and width > LANES


def _by_head(x_NTK: jax.Array) -> jax.Array:
    """[N K, T, 1, ...]: a block for each head."""
    _, T, _, *rest = x_NTK.shape
    return x_NTK.swapaxes(1, 2).reshape(-1, T, 1, *rest)


def _pages_by_head(pool: jax.Array) -> jax.Array:
    return pool.reshape(-1, *pool.shape[2:])


def _sequences_by_head(K: int, x_N: jax.Array, table_NM: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each block's `x` once for each head, and the tables of those heads' own pages."""
    table_NKM = K * table_NM[:, None] + jnp.arange(K)[:, None]
    return jnp.repeat(x_N, K, axis=0), table_NKM.reshape(-1, table_NM.shape[1])
