"""What a group's rewards say: whether it has collapsed, and each rollout's advantage."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from hintrl.records import collapses

STD_EPSILON = 1e-4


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


def group_advantages(rewards_G: ArrayLike, valid_G: ArrayLike = True, *, divide_by_std: bool = True) -> jax.Array:
    """(R - mean) / (sample std + 1e-4) among the valid rows of one group. Equal rewards give exactly 0."""
    rewards_G = jnp.asarray(rewards_G, jnp.float32)
    if rewards_G.ndim != 1:
        raise ValueError(f"group_advantages takes one group, not the shape {rewards_G.shape}. Use jax.vmap for many.")
    valid_G = jnp.broadcast_to(jnp.asarray(valid_G, bool), rewards_G.shape)
    return (standardised if divide_by_std else centred)(rewards_G, valid_G)


def per_token(advantages: ArrayLike, like_GT: ArrayLike) -> jax.Array:
    """[G] is one for each rollout. Broadcasting would lay it along the tokens."""
    advantages = jnp.asarray(advantages)
    return advantages[..., None] if advantages.ndim < jnp.asarray(like_GT).ndim else advantages


def centred(rewards_G: jax.Array, valid_G: jax.Array) -> jax.Array:
    """R - mean (Dr. GRPO, arXiv 2503.20783). Exactly 0 when the valid rewards are equal, and for invalid rows."""
    # Measured from one of the rewards, equal ones cancel exactly; their mean could be off by a rounding.
    shifted_G = jnp.where(valid_G, rewards_G - rewards_G[valid_G.argmax()], 0)
    return jnp.where(valid_G, shifted_G - shifted_G.sum() / jnp.maximum(valid_G.sum(), 1), 0)


def standardised(rewards_G: jax.Array, valid_G: jax.Array) -> jax.Array:
    """(R - mean) / (sample std + 1e-4) (GRPO, arXiv 2402.03300)."""
    centred_G = centred(rewards_G, valid_G)
    std = jnp.sqrt(jnp.square(centred_G).sum() / jnp.maximum(valid_G.sum() - 1, 1))
    return centred_G / (std + STD_EPSILON)
