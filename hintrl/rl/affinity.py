"""Affinity: how well a group's rollouts suit the policy that learns from them (HINT, arXiv 2510.09388)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Affinity(NamedTuple):
    eur: jax.Array
    uc: jax.Array
    affinity: jax.Array


def measure(log_ratio_GT: jax.Array, advantages_GT: jax.Array, mask_GT: jax.Array, epsilon: float) -> Affinity:
    """With weights w = |A|, and I the tokens whose ratio is in [1 - epsilon, 1 + epsilon]:

        EUR      = (sum of w over I) / (sum of all w)
        UC       = the w-weighted standard deviation of the log-ratio over I
        Affinity = EUR * exp(-UC / tau),  tau = ln(1 + epsilon) / 2

    All three are 0 when the weights over I sum to 0.
    """
    weight_GT = jnp.where(mask_GT, jnp.abs(advantages_GT), 0)
    inside_GT = mask_GT & (log_ratio_GT >= math.log1p(-epsilon)) & (log_ratio_GT <= math.log1p(epsilon))
    inside_weight_GT, log_ratio_GT = jnp.where(inside_GT, weight_GT, 0), jnp.where(inside_GT, log_ratio_GT, 0)
    inside = inside_weight_GT.sum()

    def per(total: jax.Array, weight: jax.Array) -> jax.Array:
        return total / jnp.where(weight > 0, weight, 1)

    # Two sums of the same weights can differ by a rounding, and EUR must be exactly 1 when no token is outside.
    eur = per(inside, inside + jnp.where(inside_GT, 0, weight_GT).sum())
    mean = per((inside_weight_GT * log_ratio_GT).sum(), inside)
    uc = jnp.sqrt(per((inside_weight_GT * jnp.square(log_ratio_GT - mean)).sum(), inside))
    return Affinity(eur, uc, eur * jnp.exp(-uc / (math.log1p(epsilon) / 2)))
