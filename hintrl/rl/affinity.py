"""Affinity: how well a group's rollouts suit the policy that learns from them (HINT, arXiv 2510.09388)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from hintrl.rl.advantages import per_token


class Affinity(NamedTuple):
    eur: jax.Array
    uc: jax.Array
    affinity: jax.Array


def measure_affinity(
    log_ratio_GT: ArrayLike, advantages: ArrayLike, mask_GT: ArrayLike = True, *, epsilon: float = 0.2
) -> Affinity:
    """AAPO's Affinity. With weights w = |A|, and I the tokens whose ratio is in [1 - epsilon, 1 + epsilon]:

    EUR      = (sum of w over I) / (sum of all w)
        UC       = the w-weighted standard deviation of the log-ratio over I
        Affinity = EUR * exp(-UC / tau),  tau = ln(1 + epsilon) / 2

    All three are 0 when the weights over I sum to 0.
    """
    log_ratio_GT = jnp.asarray(log_ratio_GT)
    mask_GT = jnp.broadcast_to(jnp.asarray(mask_GT, bool), log_ratio_GT.shape)
    weight_GT = jnp.where(mask_GT, jnp.abs(per_token(advantages, log_ratio_GT)), 0)
    inside_GT = mask_GT & (log_ratio_GT >= math.log1p(-epsilon)) & (log_ratio_GT <= math.log1p(epsilon))
    inside_weight_GT = jnp.where(inside_GT, weight_GT, 0)
    log_ratio_GT = jnp.where(inside_GT, log_ratio_GT, 0)
    inside = inside_weight_GT.sum()

    def per(total: jax.Array, weight: jax.Array) -> jax.Array:
        return total / jnp.where(weight > 0, weight, 1)

    # Two sums of the same weights can differ by a rounding, and EUR must be exactly 1 when no token is outside.
    eur = per(inside, inside + jnp.where(inside_GT, 0, weight_GT).sum())
    mean = per((inside_weight_GT * log_ratio_GT).sum(), inside)
    uc = jnp.sqrt(per((inside_weight_GT * jnp.square(log_ratio_GT - mean)).sum(), inside))
    return Affinity(eur, uc, eur * jnp.exp(-uc / (math.log1p(epsilon) / 2)))


def aapo_gate(
    log_ratio_GT: ArrayLike,
    advantages: ArrayLike,
    mask_GT: ArrayLike = True,
    *,
    epsilon: float = 0.2,
    power: float = 1.0,
) -> jax.Array:
    """stop_gradient(Affinity) ** power: the factor by which AAPO multiplies a hinted group's loss."""
    log_ratio_GT, advantages = (jax.lax.stop_gradient(jnp.asarray(x)) for x in (log_ratio_GT, advantages))
    return measure_affinity(log_ratio_GT, advantages, mask_GT, epsilon=epsilon).affinity ** power
