"""The three ways in which tokens see each other: as whole sequences, in packed buffers, and through a KV cache.

A view's `attention` gives the function that each layer with that window calls. It runs a kernel on each device's
share of the mesh.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from hintrl.model.attention.blocks import MASKED
from hintrl.model.attention.interface import Blocks, Heads, PackedKernel, PagedKernel
from hintrl.model.matmul import stored_dtype
from hintrl.parallel.layout import Layout

# A layer's pool, or None where there is none. It holds each device's own pages, one device after another.
# With an axis for the devices it would have to be reshaped, and XLA copies a pool of one head to do that.
Cache = Any
POOL_AXES = ("rows",)
# (q_BTKQH, k_BTKH, v_BTKH, the cache) -> the output, and the cache with those keys and values in it
Attend = Callable[[jax.Array, jax.Array, jax.Array, Cache], tuple[jax.Array, Cache]]


class CacheSizes(NamedTuple):
    """All that the shape of a mixer's cache may follow from."""

    layout: Layout
    kernel: PagedKernel
    dtype: str
    shards: int
    slots: int  # this and `pages` are on each shard
    pages: int
    page_tokens: int


@dataclass(frozen=True)
class Whole:
    """Attention over whole sequences.

    Every score is computed, and most are masked. All kernels are tested against this.
    """

    mask_BT: jax.Array

    @property
    def positions_BT(self) -> jax.Array:
        """Padding, on either side, takes no position."""
        return jnp.maximum(jnp.cumsum(self.mask_BT, axis=-1) - 1, 0)

    def attention(self, heads: Heads, window: int) -> Attend:
        place_T = jnp.arange(self.mask_BT.shape[1])
        behind_TU = place_T[:, None] - place_T
        visible_BTU = (behind_TU >= 0) & (behind_TU < (window or len(place_T))) & self.mask_BT[:, None, :]

        def attend(q_BTKQH: jax.Array, k_BUKH: jax.Array, v_BUKH: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
            k_BKUH = k_BUKH.swapaxes(1, 2)
            v_BKUH = v_BUKH.swapaxes(1, 2)
            scores = jnp.einsum("btkqh,bkuh->bktqu", q_BTKQH, k_BKUH, preferred_element_type=jnp.float32)
            scores = jnp.where(visible_BTU[:, None, :, None, :], scores * heads.width**-0.5, MASKED)
            weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
            rounded = weights.astype(v_BKUH.dtype)
            out_BKTQH = jnp.einsum("bktqu,bkuh->bktqh", rounded, v_BKUH, preferred_element_type=jnp.float32)
            return (out_BKTQH / weights.sum(-1, keepdims=True)).swapaxes(1, 2), cache

        return attend


@dataclass(frozen=True)
class Packed:
    """A buffer on each shard, in which a token sees its prompt and its own row."""

    layout: Layout
    kernel: PackedKernel
    positions_BT: jax.Array
    places: Any
    order: Any  # in which a recurrence reads the tokens

    def attention(self, heads: Heads, window: int) -> Attend:
        plans = jax.vmap(lambda places: self.kernel.plan(places, window))(self.places)
        by_head, by_shard = partitions(self.layout, heads.kv, len(self.positions_BT))

        def on_device(q_BTKQH: jax.Array, k_BTKH: jax.Array, v_BTKH: jax.Array, plans: Any) -> jax.Array:
            # Not `vmap`, since each buffer has its own number of blocks. A device usually has one buffer.
            outputs = [
                self.kernel.attend(q_BTKQH[buffer], k_BTKH[buffer], v_BTKH[buffer], _entry(plans, buffer), window)
                for buffer in range(len(q_BTKQH))
            ]
            return jnp.stack(outputs)

        sharded = on_each_device(self.layout, on_device, (by_head, by_head, by_head, by_shard), by_head)
        return lambda q_BTKQH, k_BTKH, v_BTKH, cache: (sharded(q_BTKQH, k_BTKH, v_BTKH, plans), cache)


@dataclass(frozen=True)
class Paged:
    """Attention through the KV cache, for `Blocks` on each shard.

    They write and read only the pages of their own tables, which stay on that shard.
    """

    layout: Layout
    kernel: PagedKernel
    positions_BNT: jax.Array
    table_BNM: jax.Array
    page_tokens: int
    entry_BN: jax.Array | None  # in prefill, where each row's recurrent state is kept. In decoding, that is its slot

    @property
    def positions_BT(self) -> jax.Array:
        return self.positions_BNT.reshape(len(self.positions_BNT), -1)

    def attention(self, heads: Heads, window: int) -> Attend:
        B, N, T = self.positions_BNT.shape
        blocks = Blocks(self.positions_BNT, self.table_BNM)
        own_heads = heads_on_device(self.layout, heads)
        plans = jax.vmap(lambda blocks: self.kernel.plan(blocks, own_heads, self.page_tokens, window))(blocks)
        by_head, by_shard = partitions(self.layout, heads.kv, B)
        by_pool = _pool_partition(self.layout)

        def on_device(
            tokens: tuple[jax.Array, ...], cache: Cache, blocks: Blocks, plans: Any
        ) -> tuple[jax.Array, Cache]:
            q_NTKQH, k_NTKH, v_NTKH = (x.reshape(N, T, *x.shape[2:]) for x in tokens)
            pool = self.kernel.write(cache, k_NTKH, v_NTKH, _entry(blocks, 0))
            out_NTKQH = self.kernel.attend(q_NTKQH, pool, _entry(plans, 0), window)
            return out_NTKQH.reshape(tokens[0].shape), pool

        sharded = on_each_device(self.layout, on_device, (by_head, by_pool, by_shard, by_shard), (by_head, by_pool))
        return lambda q_BTKQH, k_BTKH, v_BTKH, cache: sharded((q_BTKQH, k_BTKH, v_BTKH), cache, blocks, plans)


View = Whole | Packed | Paged


def heads_on_device(layout: Layout, heads: Heads) -> Heads:
    return heads._replace(kv=heads.kv // _head_shards(layout, heads))


def row_shards(layout: Layout, heads: Heads) -> int:
    """How many pools a layer has. Where there are too few key/value heads for `tensor`, it splits the rows too."""
    return layout.mesh.size // _head_shards(layout, heads)


def abstract_pool(sizes: CacheSizes, heads: Heads) -> jax.ShapeDtypeStruct:
    layout = sizes.layout
    shape = layout.mesh.size * sizes.pages, *sizes.kernel.page_shape(heads_on_device(layout, heads), sizes.page_tokens)
    return jax.ShapeDtypeStruct(
        shape, stored_dtype(layout.platform, sizes.dtype), sharding=layout.sharding(POOL_AXES, shape)
    )


def copy_pages(layout: Layout, heads: Heads, cache: Cache, source_BC: jax.Array, target_BC: jax.Array) -> Cache:
    """The cache, with each source page copied to its target. A target of -1 is padding."""

    def on_device(pool: Cache, source_1C: jax.Array, target_1C: jax.Array) -> Cache:
        target_C = jnp.where(target_1C[0] >= 0, target_1C[0], len(pool))
        return pool.at[target_C].set(pool[source_1C[0]], mode="drop")

    by_pool = _pool_partition(layout)
    _, by_shard = partitions(layout, heads.kv, len(source_BC))
    return on_each_device(layout, on_device, (by_pool, by_shard, by_shard), by_pool)(cache, source_BC, target_BC)


def _head_shards(layout: Layout, heads: Heads) -> int:
    tensor = layout.shape.tensor
    return 1 if heads.kv % tensor else tensor


def partitions(layout: Layout, kv_heads: int, batch: int) -> tuple[PartitionSpec, PartitionSpec]:
    """The partitions of an array [B, T, K, ...], and of one [B, ...] that has no heads."""
    by_head = layout.sharding(("batch", None, "kv_heads"), (batch, 1, kv_heads)).spec
    return by_head, PartitionSpec(*by_head[:1])


def _pool_partition(layout: Layout) -> PartitionSpec:
    return layout.sharding(POOL_AXES, (layout.mesh.size,)).spec


def on_each_device(layout: Layout, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    return jax.shard_map(function, mesh=layout.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _entry(arrays: Any, number: int) -> Any:
    return jax.tree.map(lambda array: array[number], arrays)
