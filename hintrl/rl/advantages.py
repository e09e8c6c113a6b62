"""Advantages within one group."""

import jax
import jax.numpy as jnp

STD_EPSILON = 1e-4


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
