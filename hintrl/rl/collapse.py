"""The collapse detector."""

import jax


@jax.jit
def is_collapsed(
    correct_PG: jax.Array, counted_PG: jax.Array, cut_off_PG: jax.Array, spare_cut_off: jax.Array | bool
) -> jax.Array:
    """True for each group that has counted rollouts and none correct among them.

    Padding and checker errors are not counted. With `spare_cut_off`, a group in which every rollout
    ran out of tokens is not collapsed: it needs a higher cap, not a hint.
    """
    failed_P = counted_PG.any(-1) & ~(correct_PG & counted_PG).any(-1)
    all_cut_off_P = (cut_off_PG | ~counted_PG).all(-1)
    return failed_P & ~(all_cut_off_P & spare_cut_off)
