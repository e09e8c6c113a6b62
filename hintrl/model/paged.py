"""Attention over a pool of pages, for prefill and decoding. A row writes and reads the pages of its own table only.

Each shard has its own pages. A pool's arrays are [B, K, L * pages, U, H]: the layers share an axis, so that a kernel
can be handed the whole pool, where a slice of it would be a copy.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention
from jax.sharding import PartitionSpec

from hintrl.model import blocks
from hintrl.model.attention import KeysValues, Layer
from hintrl.model.products import stored_dtype
from hintrl.model.spec import ModelSpec
from hintrl.parallel.layout import Layout

TPU_LANES = 128
KERNEL_PAGES = 2  # the kernel reads this many at once, whether a row has filled them or not
NEIGHBOURS = 8  # rows that read the pages they share together
# Numbers in the keys that one round of plain attention reads. A CPU wants a round to stay in its cache.
CPU_ROUND, ACCELERATOR_ROUND = 100_000, 4_000_000

Pool = tuple[jax.Array, ...]  # keys and values, or one array with each key beside its value


def shards_of(spec: ModelSpec, layout: Layout) -> int:
    """Where there are too few key/value heads for `tensor`, it splits the rows too."""
    return layout.mesh.size if spec.kv_heads % layout.mesh.shape["tensor"] else layout.batch_shards


def abstract_pool(spec: ModelSpec, layout: Layout, dtype: str, pages: int, page_tokens: int) -> tuple[Any, ...]:
    """A TPU would pad and keep copying a last axis of only 64, so there narrow keys and values are paired."""
    parts = 1 if layout.platform == "tpu" and spec.head_width % TPU_LANES else 2
    shape = shards_of(spec, layout), spec.kv_heads, spec.layers * pages, page_tokens, 2 * spec.head_width // parts
    return (
        jax.ShapeDtypeStruct(
            shape, stored_dtype(layout, dtype), sharding=layout.sharding(("batch", "kv_heads"), shape)
        ),
    ) * parts


def attention(
    spec: ModelSpec, layout: Layout, use_kernel: bool, pool: Pool, positions_BNT: jax.Array, table_BNM: jax.Array
) -> Callable[[jax.Array, KeysValues, Layer, Pool], tuple[jax.Array, Pool]]:
    """For N blocks of T tokens on each shard, each block with a table of its row's pages. Position -1 is padding.

    Returns the function that every layer calls: it writes the new keys and values, and then reads.
    """
    (_, N, T), (_, _, stacked, U, _) = positions_BNT.shape, pool[0].shape
    use_kernel = use_kernel and T == 1
    round_size = CPU_ROUND if layout.platform == "cpu" else ACCELERATOR_ROUND
    most_pairs = N * min(T, 8)  # so that a round is seldom mostly padding
    at_once = max(min(round_size // (U * spec.kv_heads * spec.head_width), most_pairs), 1)

    def reads_within(window: int) -> Any:
        return jax.vmap(functools.partial(_list_reads, U, at_once, window, not spec.window))(positions_BNT, table_BNM)

    everything = table_BNM.shape[-1] * U
    reads = reads_within(spec.window) if spec.window else None, reads_within(everything)

    def on_shard(layer: Layer, by_head: Any, by_shard: Any) -> tuple[jax.Array, Pool]:
        (q_KTQH, new, pool), (positions_NT, table_NM, reads) = jax.tree.map(lambda x: x[0], (by_head, by_shard))
        K, _, Q, H = q_KTQH.shape
        table_NM += layer.number * (stacked // spec.layers)
        pool = _write(pool, new, positions_NT, table_NM)
        q_NKRH = q_KTQH.reshape(K, N, T * Q, H).swapaxes(0, 1)

        def in_kernel() -> jax.Array:
            lengths_N, scaled = positions_NT[:, 0] + 1, q_NKRH.reshape(N, K * Q, H) * H**-0.5
            out = paged_attention(scaled, *pool, lengths_N, table_NM, pages_per_compute_block=KERNEL_PAGES)
            return out.reshape(q_NKRH.shape)

        def in_plain_jax() -> jax.Array:
            return _read(
                q_NKRH, pool, positions_NT, table_NM, layer.choose(spec.window, everything), *layer.choose(*reads)
            )

        if use_kernel and spec.window:  # the kernel has no window
            out = jax.lax.cond(layer.windowed, in_plain_jax, in_kernel)
        else:
            out = in_kernel() if use_kernel else in_plain_jax()
        return jax.tree.map(lambda x: x[None], (out.reshape(N, K, -1, H).swapaxes(0, 1).reshape(q_KTQH.shape), pool))

    def attend(q_BTKQH: jax.Array, new: KeysValues, layer: Layer, pool: Pool) -> tuple[jax.Array, Pool]:
        heads = layout.sharding(("batch", "kv_heads"), pool[0].shape).spec
        specs = PartitionSpec(), heads, PartitionSpec(*heads[:1])
        sharded = jax.shard_map(on_shard, mesh=layout.mesh, in_specs=specs, out_specs=heads, check_vma=False)
        out, pool = sharded(layer, (q_BTKQH.swapaxes(1, 2), new, pool), (positions_BNT, table_BNM, reads))
        return out.swapaxes(1, 2), pool

    return attend


def copy_pages(spec: ModelSpec, layout: Layout, pool: Pool, source_BC: jax.Array, target_BC: jax.Array) -> Pool:
    """In every layer. A target of -1 is padding."""
    stacked = pool[0].shape[2]

    def on_shard(pool: Pool, source_1C: jax.Array, target_1C: jax.Array) -> Pool:
        head_K11, first_L1 = (
            jnp.arange(pool[0].shape[1])[:, None, None],
            jnp.arange(0, stacked, stacked // spec.layers)[:, None],
        )
        target_LC = jnp.where(target_1C >= 0, first_L1 + target_1C, stacked)
        return tuple(x.at[0, head_K11, target_LC].set(x[0, head_K11, first_L1 + source_1C], mode="drop") for x in pool)

    heads = layout.sharding(("batch", "kv_heads"), pool[0].shape).spec
    specs = heads, PartitionSpec(*heads[:1]), PartitionSpec(*heads[:1])
    sharded = jax.shard_map(on_shard, mesh=layout.mesh, in_specs=specs, out_specs=heads, check_vma=False)
    return sharded(pool, source_BC, target_BC)


def _write(pool: Pool, new: KeysValues, positions_NT: jax.Array, table_NM: jax.Array) -> Pool:
    """Indexes every leading axis, so that XLA scatters in place and does not transpose the pool."""
    K, stacked, U, _ = pool[0].shape
    page_NT = jnp.where(
        positions_NT >= 0, jnp.take_along_axis(table_NM, positions_NT // U, axis=1, mode="clip"), stacked
    )
    at = jnp.arange(K)[:, None], page_NT.ravel(), positions_NT.ravel() % U
    parts = new if len(pool) == 2 else [jnp.concatenate(new, axis=-1)]
    return tuple(x.at[at].set(part.view(x.dtype), mode="drop") for x, part in zip(pool, parts, strict=True))


def _list_reads(
    U: int, at_once: int, window: int, share: bool, positions_NT: jax.Array, table_NM: jax.Array
) -> tuple[blocks.Pairs, Any]:
    """The pages that each block reads alone, and in decoding those that several neighbours read together."""
    (N, T), M = positions_NT.shape, table_NM.shape[1]
    wanted_NM = jnp.arange(M) * U <= positions_NT.max(-1, keepdims=True)
    wanted_NM &= (jnp.arange(M) + 1) * U > positions_NT[:, :1] - window + 1
    if not share or T > 1 or N % NEIGHBOURS or M <= KERNEL_PAGES:
        return blocks.list_pairs(wanted_NM, max(at_once // min(T, 2), 1)), None
    pages = jnp.where(wanted_NM, table_NM, -1).reshape(-1, NEIGHBOURS, M)
    same = (pages[:, :, None] == pages[:, None, :]) & (pages >= 0)[:, :, None]
    shared_NM, first_NM = (
        (same.sum(2) > 1).reshape(N, M),
        (same.argmax(2) == jnp.arange(NEIGHBOURS)[:, None]).reshape(N, M),
    )
    together = blocks.list_pairs((shared_NM & first_NM).reshape(-1, NEIGHBOURS * M), max(at_once // 4, 1))
    return blocks.list_pairs(wanted_NM & ~shared_NM, at_once), together


def _read(
    q_NKRH: jax.Array,
    pool: Pool,
    positions_NT: jax.Array,
    table_NM: jax.Array,
    window: Any,
    alone: blocks.Pairs,
    together: Any,
) -> jax.Array:
    (N, K, R, H), M, U = q_NKRH.shape, table_NM.shape[1], pool[0].shape[2]
    positions_NR1 = jnp.repeat(positions_NT, R // positions_NT.shape[1], axis=1)[..., None]

    def pages(page_W: jax.Array) -> list[jax.Array]:
        found = [x[jnp.arange(K), page_W[:, None]].view(q_NKRH.dtype) for x in pool]
        return found if len(found) == 2 else jnp.split(found[0], 2, axis=-1)

    def fetch_alone(block_W: jax.Array, number_W: jax.Array) -> blocks.Triple:
        keys, values = pages(table_NM[block_W, number_W])
        behind_WRU = positions_NR1[block_W] - (number_W[:, None, None] * U + jnp.arange(U))
        return keys, values, (behind_WRU >= 0) & (behind_WRU < window)

    def fetch_together(neighbours_W: jax.Array, listed_W: jax.Array) -> blocks.Triple:
        """A page that rows share is full, so each of them sees all of it."""
        (first_W, number_W), row_WG = divmod(listed_W, M), neighbours_W[:, None] * NEIGHBOURS + jnp.arange(NEIGHBOURS)
        page_W = table_NM[neighbours_W * NEIGHBOURS + first_W, number_W]
        has_WG = (table_NM[row_WG, number_W[:, None]] == page_W[:, None]) & (
            number_W[:, None] * U <= positions_NT[row_WG, 0]
        )
        keys, values = pages(page_W)
        return keys, values, jnp.repeat(has_WG, R, axis=1)[..., None]

    out, log_mass = blocks.attend(q_NKRH, alone, fetch_alone)
    if together is None:
        return out
    grouped = q_NKRH.reshape(-1, NEIGHBOURS, K, R, H).swapaxes(1, 2).reshape(-1, K, NEIGHBOURS * R, H)
    shared, shared_log_mass = (
        x.reshape(-1, K, NEIGHBOURS, R, *x.shape[3:]).swapaxes(1, 2).reshape(N, K, R, *x.shape[3:])
        for x in blocks.attend(grouped, together, fetch_together)
    )
    # A softmax over two sets of keys is the two softmaxes, weighted by their normalisers.
    share = jax.nn.sigmoid(shared_log_mass - log_mass)[..., None]
    return (share * shared + (1 - share) * out).astype(out.dtype)
