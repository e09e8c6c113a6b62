"""The collapse detector."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from hintrl.records import collapses


def is_collapsed(
    correct_PG: ArrayLike, counted_PG: ArrayLike = True, cut_off_PG: ArrayLike = False, spare_cut_off: ArrayLike = False
) -> jax.Array:
    """True for each group that has counted rollouts and none correct among them.

    Padding and checker errors are not counted. With `spare_cut_off`, a group in which every rollout
    ran out of tokens is not collapsed: it needs a higher cap, not a hint.
    """
    flags_PG = [jnp.asarray(x, bool) for x in (correct_PG, counted_PG, cut_off_PG)]
    correct, counted, cut_off = jnp.broadcast_arrays(*flags_PG)
    return collapses(correct, counted, cut_off, jnp.asarray(spare_cut_off, bool))
