"""The collapse detector."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def is_collapsed(
    correct_PG: ArrayLike, counted_PG: ArrayLike = True, cut_off_PG: ArrayLike = False, spare_cut_off: ArrayLike = False
) -> jax.Array:
    """True for each group that has counted rollouts and none correct among them.

    Padding and checker errors are not counted. With `spare_cut_off`, a group in which every rollout
    ran out of tokens is not collapsed: it needs a higher cap, not a hint.
    """
    correct, counted, cut_off = jnp.broadcast_arrays(
        *(jnp.asarray(x, bool) for x in (correct_PG, counted_PG, cut_off_PG))
    )
    failed_P = counted.any(-1) & ~(correct & counted).any(-1)
    return failed_P & ~((cut_off | ~counted).all(-1) & spare_cut_off)
