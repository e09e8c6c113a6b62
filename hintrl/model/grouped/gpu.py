"""The grouped matmul on a GPU, as two Pallas kernels for Triton. A program computes one block of the result."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from hintrl.model.grouped.kernels import tile_ranges
from hintrl.model.grouped.tiles import Tiles
from hintrl.support import buckets

SMALLEST_SIDE = 16  # of a matmul on the tensor cores
LARGEST_SIDE = 128
SUMMED_BYTES = 128  # of each row at once. Three stages of two such blocks fit any card's shared memory
TILES_AN_EXPERT = 4  # so that padding adds at most a quarter to the work


@dataclass(frozen=True)
class Triton:
    interpret: bool = False  # on a CPU, for tests

    def tile(self, rows: float) -> int:
        at_most = max(int(rows / TILES_AN_EXPERT), 1)
        return min(max(2 ** int(math.log2(at_most)), SMALLEST_SIDE), LARGEST_SIDE)

    def times(self, x_RI: jax.Array, matrices: jax.Array, tiles: Tiles, axis: int) -> jax.Array:
        outputs = matrices.shape[3 - axis]
        x_RI = _padded(x_RI)
        matrices = _padded(matrices)
        width = matrices.shape[3 - axis]
        side = math.gcd(width, LARGEST_SIDE)
        step = math.gcd(x_RI.shape[1], SUMMED_BYTES // x_RI.dtype.itemsize)

        def kernel(expert_J: Any, x_RI: Any, matrices: Any, y_TO: Any) -> None:
            columns = pl.ds(pl.program_id(0) * side, side)
            rows = pl.ds(pl.program_id(1) * tiles.size, tiles.size)
            expert = expert_J[pl.program_id(1)]

            def add_step(number: jax.Array, sum_TO: jax.Array) -> jax.Array:
                summed = pl.ds(number * step, step)
                block = matrices[expert, columns, summed].T if axis == 2 else matrices[expert, summed, columns]
                return sum_TO + jnp.dot(x_RI[rows, summed], block, preferred_element_type=jnp.float32)

            @pl.when(expert < matrices.shape[0])
            def _() -> None:
                sum_TO = jax.lax.fori_loop(0, x_RI.shape[1] // step, add_step, jnp.zeros(y_TO.shape))
                y_TO[...] = sum_TO.astype(y_TO.dtype)

        block = pl.BlockSpec((tiles.size, side), lambda column, tile: (tile, column))
        like = jax.ShapeDtypeStruct((len(x_RI), width), x_RI.dtype)
        call = self._call("grouped_times", kernel, (width // side, len(tiles.expert_J)), block, like)
        return call(tiles.expert_J, x_RI, matrices)[:, :outputs]

    def outer(self, y_RO: jax.Array, x_RI: jax.Array, tiles: Tiles) -> jax.Array:
        wanted = y_RO.shape[1], x_RI.shape[1]
        y_RO = _padded(y_RO)
        x_RI = _padded(x_RI)
        like = jax.ShapeDtypeStruct((len(tiles.rows_E), y_RO.shape[1], x_RI.shape[1]), x_RI.dtype)
        high, wide = (math.gcd(size, LARGEST_SIDE) for size in like.shape[1:])
        step = min(tiles.size, SUMMED_BYTES // x_RI.dtype.itemsize)

        def kernel(steps_E2: Any, y_RO: Any, x_RI: Any, out_OI: Any) -> None:
            inputs = pl.ds(pl.program_id(0) * wide, wide)
            outputs = pl.ds(pl.program_id(1) * high, high)
            expert = pl.program_id(2)

            def add_step(number: jax.Array, sum_OI: jax.Array) -> jax.Array:
                rows = pl.ds(number * step, step)
                return sum_OI + jnp.dot(y_RO[rows, outputs].T, x_RI[rows, inputs], preferred_element_type=jnp.float32)

            sum_OI = jax.lax.fori_loop(steps_E2[expert, 0], steps_E2[expert, 1], add_step, jnp.zeros(out_OI.shape))
            out_OI[...] = sum_OI.astype(out_OI.dtype)

        block = pl.BlockSpec((None, high, wide), lambda column, row, expert: (expert, row, column))
        grid = like.shape[2] // wide, like.shape[1] // high, like.shape[0]
        call = self._call("grouped_outer", kernel, grid, block, like)
        return call(tile_ranges(tiles) * (tiles.size // step), y_RO, x_RI)[:, : wanted[0], : wanted[1]]

    def _call(self, name: str, kernel: Any, grid: tuple[int, ...], block: pl.BlockSpec, like: Any) -> Any:
        from jax.experimental.pallas import triton

        settings = triton.CompilerParams(num_warps=8 if like.size // math.prod(grid) > 2**13 else 4, num_stages=3)
        return pl.pallas_call(
            kernel, like, grid=grid, out_specs=block, compiler_params=settings, interpret=self.interpret, name=name
        )


def _padded(array: jax.Array) -> jax.Array:
    """The array with zeros up to whole blocks on all axes but its first, as an adapter of a low rank needs."""
    more = [(0, buckets.round_up(size, SMALLEST_SIDE) - size) for size in array.shape[1:]]
    return jnp.pad(array, [(0, 0), *more])
