"""Tokens sorted by expert into tiles of rows, and the way back. No token is dropped, however uneven the load.

Each expert's rows are padded to whole tiles, so a tile has one matrix. There is room for the most tiles that any
routes could need, and a kernel skips those that are not used.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model.fusion import computed_once
from hintrl.model.matmul import stored_dtype


class Tiles(NamedTuple):
    rows_E: jax.Array  # of each expert, with their padding
    expert_J: jax.Array  # of each tile; E if it is not used
    choice_R: jax.Array  # of each row, as token * K + k; N * K in padding
    row_NK: jax.Array  # of each choice; R if its expert is not here

    @property
    def size(self) -> int:
        """The rows in a tile."""
        return len(self.choice_R) // len(self.expert_J)


def most_rows(tokens: int, chosen: int, experts: int, tile: int) -> int:
    choices = tokens * min(chosen, experts)
    return (choices + min(experts, choices) * (tile - 1)) // tile * tile


def tiles_for(expert_NK: jax.Array, experts: int, tile: int) -> Tiles:
    """The tiles for these choices. One that is not between 0 and `experts` gets no row."""
    N, K = expert_NK.shape
    R = most_rows(N, K, experts, tile)
    expert_M = jnp.where((expert_NK >= 0) & (expert_NK < experts), expert_NK, experts).ravel()
    count_E = (expert_M[:, None] == jnp.arange(experts)).sum(0, dtype=jnp.int32)
    rows_E = (count_E + tile - 1) // tile * tile
    end_E = jnp.cumsum(rows_E)
    padding_before_E = (end_E - rows_E) - (jnp.cumsum(count_E) - count_E)

    place_M = jnp.arange(N * K)
    sorted_M, choice_M = jax.lax.sort((expert_M, place_M), num_keys=2)
    row_M = jnp.where(sorted_M < experts, place_M + padding_before_E[sorted_M], R)
    return Tiles(
        rows_E=rows_E,
        expert_J=(jnp.arange(0, R, tile)[:, None] >= end_E).sum(1, dtype=jnp.int32),
        choice_R=jnp.full(R, N * K).at[row_M].set(choice_M, mode="drop"),
        row_NK=jnp.zeros_like(row_M).at[choice_M].set(row_M, unique_indices=True).reshape(N, K),
    )


# These two are each other's transpose. JAX's own would be a scatter, which a GPU sums in no fixed order.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def to_rows(platform: str, x_ND: jax.Array, tiles: Tiles) -> jax.Array:
    """[R, D]: each token, in the row of each of its choices. Padding is 0."""
    return _taken(platform, x_ND, tiles.choice_R // tiles.row_NK.shape[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def to_tokens(platform: str, y_RD: jax.Array, tiles: Tiles) -> jax.Array:
    """[N, D]: the sum of each token's rows."""
    by_choice = (_taken(platform, y_RD, row_N).astype(jnp.float32) for row_N in tiles.row_NK.T)
    return functools.reduce(jnp.add, by_choice).astype(y_RD.dtype)


def _taken(platform: str, table: jax.Array, ids: jax.Array) -> jax.Array:
    """The table's rows, with zeros for an id beyond it."""

    def take(table: jax.Array, ids: jax.Array) -> jax.Array:
        return table.view(stored_dtype(platform, table.dtype)).at[ids].get(mode="fill", fill_value=0)

    return computed_once(take, table, ids).view(table.dtype)


def _transposed(function: Any, platform: str, tiles: Tiles, cotangent: jax.Array) -> tuple[jax.Array, None]:
    return function(platform, cotangent, tiles), None


to_rows.defvjp(lambda *given: (to_rows.fun(*given), given[-1]), functools.partial(_transposed, to_tokens))
to_tokens.defvjp(lambda *given: (to_tokens.fun(*given), given[-1]), functools.partial(_transposed, to_rows))
