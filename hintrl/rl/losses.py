"""Losses for each token of one group, and the weights that turn them into one number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

ArrayFunction = Callable[..., jax.Array]


@dataclass(frozen=True)
class LossSettings:
    """The config's `loss` section describes each field."""

    clip: bool
    clip_low: float
    clip_high: float
    ratio: str
    aggregation: str
    divide_by_std: bool
    shaping_gamma: float
    kl_weight: float
    entropy_weight: float
    mask_cut_off: bool
    rescore: bool
    hinted_old_log_probs: str
    gap_weight_cap: float
    affinity_lambda: float
    affinity_epsilon: float
    advantage: ArrayFunction | None
    token_loss: ArrayFunction | None
    gate: ArrayFunction | None

    @property
    def needs_advantage(self) -> bool:
        """Whether a rollout without advantage has no loss and no gradient, so that skipping it is exact."""
        return not (self.kl_weight or self.entropy_weight or self.token_loss)

    @property
    def needs_entropy(self) -> bool:
        return self.entropy_weight != 0


def masked_log_ratio(log_probs: jax.Array, other_log_probs: jax.Array, mask: jax.Array) -> jax.Array:
    """Masked before any `exp`: an overflow in padding would make the gradient NaN."""
    return jnp.where(mask, log_probs - other_log_probs, 0)


def token_ratio(settings: LossSettings, log_ratio_GT: jax.Array, mask_GT: jax.Array) -> jax.Array:
    """Each token's own ratio, or exp(mean log-ratio) of its sequence (GSPO, arXiv 2507.18071)."""
    if settings.ratio == "sequence":
        mean_G1 = log_ratio_GT.sum(-1, keepdims=True) / jnp.maximum(mask_GT.sum(-1, keepdims=True), 1)
        log_ratio_GT = jnp.broadcast_to(mean_G1, log_ratio_GT.shape)
    return jnp.exp(log_ratio_GT)


def clipped_loss(ratio_GT: jax.Array, advantages_GT: jax.Array, low: float, high: float) -> tuple[jax.Array, jax.Array]:
    """-min(r A, clip(r, 1 - low, 1 + high) A) (PPO, arXiv 1707.06347), and where the clip took effect."""
    free_GT = -ratio_GT * advantages_GT
    held_GT = -jnp.clip(ratio_GT, 1 - low, 1 + high) * advantages_GT
    clipped_GT = held_GT > free_GT
    return jnp.where(clipped_GT, held_GT, free_GT), clipped_GT


def shaped_loss(log_probs_GT: jax.Array, advantages_GT: jax.Array, gamma: float) -> jax.Array:
    """-A p / (p + gamma) (LUFFY, arXiv 2504.14945). The weight on log p's gradient peaks at A / 4, at p = gamma."""
    return -advantages_GT * jax.nn.sigmoid(log_probs_GT - jnp.log(gamma))


def k3_divergence(log_probs: jax.Array, reference_log_probs: jax.Array, mask: jax.Array) -> jax.Array:
    """exp(d) - d - 1 with d = reference - new: an estimate of KL that is never negative."""
    d = masked_log_ratio(reference_log_probs, log_probs, mask)
    return jnp.expm1(d) - d


def gap_weight(trainer_log_probs: jax.Array, sampler_log_probs: jax.Array, cap: jax.Array | float) -> jax.Array:
    """min(trainer's probability / sampler's, cap): a truncated importance weight."""
    return jnp.minimum(jnp.exp(trainer_log_probs - sampler_log_probs), cap)


def row_weights(lengths: Sequence[int], aggregation: str, max_new_tokens: int) -> np.ndarray:
    """The loss is the sum over rows of weight * (sum of token losses). A row of length 0 is left out.

    Taken over the whole mini-batch beforehand, the weights make the result independent of how the
    rows are then split, sharded or skipped.
    """
    length = np.asarray(lengths, np.float64)
    rows = np.count_nonzero(length)
    divisors = {"sequence": length * rows, "token": length.sum(), "constant": max_new_tokens * rows}
    return np.where(length > 0, 1 / np.maximum(divisors[aggregation], 1), 0)
