"""The grouped matmul with its gradient, and its kernels in plain JAX and for a TPU.

`lax.ragged_dot` serves only a TPU. For a CPU or a GPU, XLA would multiply every row by every expert.
"""

import functools
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from hintrl.model.fusion import computed_once
from hintrl.model.grouped.tiles import Tiles
from hintrl.model.matmul import stored_dtype
from hintrl.support import buckets


class GroupedKernel(Protocol):
    def tile(self, rows: float) -> int:
        """The rows in a tile, if an expert has so many on average."""

    def times(self, x_RI: jax.Array, matrices: jax.Array, tiles: Tiles, axis: int) -> jax.Array:
        """[R, O]: each row times its expert's matrix, whose `axis` is I. Rows of unused tiles may hold anything."""

    def outer(self, y_RO: jax.Array, x_RI: jax.Array, tiles: Tiles) -> jax.Array:
        """[E, O, I]: for each expert, the sum of its rows' outer products."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_matmul(kernel: GroupedKernel, x_RI: jax.Array, matrices_EOI: jax.Array, tiles: Tiles) -> jax.Array:
    return kernel.times(x_RI, matrices_EOI, tiles, 2)


def _forward(kernel: GroupedKernel, *arrays: Any) -> tuple[jax.Array, Any]:
    return grouped_matmul.fun(kernel, *arrays), arrays


def _backward(kernel: GroupedKernel, kept: Any, d_RO: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x_RI, matrices_EOI, tiles = kept
    return kernel.times(d_RO, matrices_EOI, tiles, 1), kernel.outer(d_RO, x_RI, tiles), None


grouped_matmul.defvjp(_forward, _backward)


@dataclass(frozen=True)
class TileLoop:
    """A loop over the tiles that are used. It suits a CPU, and the other kernels are checked against it."""

    platform: str = "cpu"

    def tile(self, rows: float) -> int:
        return min(max(buckets.next_power_of_two(int(rows / 2)), 8), 128)

    def times(self, x_RI: jax.Array, matrices: jax.Array, tiles: Tiles, axis: int) -> jax.Array:
        dtype = x_RI.dtype
        x_JTI = x_RI.reshape(len(tiles.expert_J), tiles.size, -1)

        def add_tile(tile: jax.Array, y_JTO: jax.Array) -> jax.Array:
            y_TO = _dot(self._entry(x_JTI, tile), self._entry(matrices, tiles.expert_J[tile]), 1, axis - 1)
            return jax.lax.dynamic_update_index_in_dim(y_JTO, y_TO.astype(dtype).view(y_JTO.dtype), tile, 0)

        y_JTO = jnp.zeros((*x_JTI.shape[:2], matrices.shape[3 - axis]), stored_dtype(self.platform, dtype))
        y_JTO = jax.lax.fori_loop(0, tiles.rows_E.sum() // tiles.size, add_tile, y_JTO)
        return y_JTO.view(dtype).reshape(len(x_RI), -1)

    def outer(self, y_RO: jax.Array, x_RI: jax.Array, tiles: Tiles) -> jax.Array:
        dtype = x_RI.dtype
        y_JTO, x_JTI = (rows.reshape(len(tiles.expert_J), tiles.size, -1) for rows in (y_RO, x_RI))

        def add_tile(tile: jax.Array, sum_OI: jax.Array) -> jax.Array:
            return sum_OI + _dot(self._entry(y_JTO, tile), self._entry(x_JTI, tile), 0, 0)

        def of_expert(ends: jax.Array) -> jax.Array:
            sum_OI = jax.lax.fori_loop(ends[0], ends[1], add_tile, jnp.zeros((y_RO.shape[1], x_RI.shape[1])))
            return sum_OI.astype(dtype).view(stored_dtype(self.platform, dtype))

        return jax.lax.map(of_expert, tile_ranges(tiles)).view(dtype)

    def _entry(self, array: jax.Array, index: jax.Array) -> jax.Array:
        """`array[index]`, read as its bits. Outside a call, XLA would turn all of the array into bits first."""
        bits = stored_dtype(self.platform, array.dtype)
        return computed_once(lambda array, index: array.view(bits)[index].view(array.dtype), array, index)


@dataclass(frozen=True)
class RaggedDot:
    """XLA's own grouped matmul for a TPU. It needs no padding."""

    def tile(self, rows: float) -> int:
        return 1

    def times(self, x_RI: jax.Array, matrices: jax.Array, tiles: Tiles, axis: int) -> jax.Array:
        return jax.lax.ragged_dot(x_RI, matrices.swapaxes(1, axis), tiles.rows_E)

    def outer(self, y_RO: jax.Array, x_RI: jax.Array, tiles: Tiles) -> jax.Array:
        is_used_R1 = (tiles.expert_J < len(tiles.rows_E))[:, None]
        axes = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        y_RO, x_RI = (jnp.where(is_used_R1, rows, 0) for rows in (y_RO, x_RI))
        return jax.lax.ragged_dot_general(y_RO, x_RI, tiles.rows_E, axes)


def tile_ranges(tiles: Tiles) -> jax.Array:
    """[E, 2]: each expert's first tile, and the one after its last."""
    end_E = jnp.cumsum(tiles.rows_E)
    return jnp.stack([end_E - tiles.rows_E, end_E], axis=1) // tiles.size


def _dot(left: jax.Array, right: jax.Array, left_axis: int, right_axis: int) -> jax.Array:
    return jnp.tensordot(left, right, (left_axis, right_axis), preferred_element_type=jnp.float32)
