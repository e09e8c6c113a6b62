"""Losses for each token of one group, and the weights that turn them into one number."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from hintrl.rl.advantages import per_token


def sequence_log_ratio(log_ratio_GT: ArrayLike, mask_GT: ArrayLike) -> jax.Array:
    """Each token gets the mean log-ratio of its response (GSPO, arXiv 2507.18071)."""
    masked_GT = jnp.where(jnp.asarray(mask_GT), jnp.asarray(log_ratio_GT), 0)
    mean_G1 = masked_GT.sum(-1, keepdims=True) / jnp.maximum(jnp.asarray(mask_GT).sum(-1, keepdims=True), 1)
    return jnp.broadcast_to(mean_G1, masked_GT.shape)


def clipped_loss(
    ratio_GT: ArrayLike, advantages: ArrayLike, *, low: float = 0.2, high: float = 0.2, dual: float = 0.0
) -> jax.Array:
    """-min(r A, clip(r, 1 - low, 1 + high) A) (PPO, arXiv 1707.06347). A is [G] or [G, T], here and below.

    With `dual`, the loss where A < 0 is at most -dual A (arXiv 1912.09729).
    """
    ratio_GT = jnp.asarray(ratio_GT)
    advantages_GT = per_token(advantages, ratio_GT)
    free_GT = -ratio_GT * advantages_GT
    held_GT = -jnp.clip(ratio_GT, 1 - low, 1 + high) * advantages_GT
    loss_GT = jnp.where(held_GT > free_GT, held_GT, free_GT)
    return jnp.where((advantages_GT < 0) & (ratio_GT > dual), -dual * advantages_GT, loss_GT) if dual else loss_GT


def cispo_loss(log_probs_GT: ArrayLike, ratio_GT: ArrayLike, advantages: ArrayLike, *, high: float = 0.2) -> jax.Array:
    """-stop_gradient(min(r, 1 + high)) A log p (CISPO, arXiv 2506.13585)."""
    weight_GT = jax.lax.stop_gradient(jnp.minimum(jnp.asarray(ratio_GT), 1 + high))
    return -weight_GT * per_token(advantages, ratio_GT) * jnp.asarray(log_probs_GT)


def shaped_loss(log_probs_GT: ArrayLike, advantages: ArrayLike, *, gamma: float = 0.1) -> jax.Array:
    """-A p / (p + gamma) (LUFFY, arXiv 2504.14945). The weight on log p's gradient peaks at A / 4, at p = gamma."""
    return -per_token(advantages, log_probs_GT) * jax.nn.sigmoid(jnp.asarray(log_probs_GT) - jnp.log(gamma))


def kl_estimate(log_probs_GT: ArrayLike, reference_log_probs_GT: ArrayLike, mask_GT: ArrayLike = True) -> jax.Array:
    """exp(d) - d - 1 with d = reference - new: an estimate of KL that is never negative (GRPO, arXiv 2402.03300)."""
    d = jnp.where(jnp.asarray(mask_GT), jnp.asarray(reference_log_probs_GT) - jnp.asarray(log_probs_GT), 0)
    return jnp.expm1(d) - d


def row_weights(lengths: Sequence[int] | np.ndarray, aggregation: str, max_new_tokens: int) -> np.ndarray:
    """The loss is the sum over rows of weight * (sum of token losses). A row of length 0 is left out.

    Taken over the whole mini-batch beforehand, the weights make the result independent of how the
    rows are then split, sharded or skipped.
    """
    length = np.asarray(lengths, np.float64)
    rows = np.count_nonzero(length)
    divisors = {
        "sequence": length * rows,
        "token": length.sum(),
        "constant": max_new_tokens * rows,
        "sum": max_new_tokens,
    }
    return np.where(length > 0, 1 / np.maximum(divisors[aggregation], 1), 0)
