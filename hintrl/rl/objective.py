"""The loss of one group, as [G, T] arrays. It knows nothing of models, buffers or devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hintrl.errors import HintRLError
from hintrl.rl import advantages, affinity, losses
from hintrl.rl.losses import LossSettings


class Scores(NamedTuple):
    """What the weights that are being trained say of each token."""

    log_probs: jax.Array
    entropy: jax.Array


class Terms(NamedTuple):
    """What is known of a group before its update. A batch adds a leading P to each."""

    mask_GT: Any
    old_log_probs_GT: Any
    sampler_log_probs_GT: Any
    rescored_log_probs_GT: Any  # the trainer's, under the prompt that the row was sampled under
    reference_log_probs_GT: Any
    given_advantages_GT: Any
    fresh_GT: Any  # sampled by these very weights, under the prompt that it is trained under
    rewards_G: Any
    judged_G: Any
    weight_G: Any
    advantages_given_G: Any  # by the method, in place of those from the rewards
    old_is_new_G: Any  # the weights have not moved since sampling ended, so no pass was spent on old log-probs
    gap_cap_G: Any  # of the weight for the gap between sampler and trainer; 0 is no such weight
    moved_G: Any  # trained under another prompt than it was sampled under
    supplied_G: Any
    off_policy_G: Any
    hinted: Any


class Mean(NamedTuple):
    """A metric that can be pooled over groups and updates."""

    total: Any
    count: Any


def group_loss(settings: LossSettings, scores: Scores, terms: Terms) -> tuple[jax.Array, dict[str, Mean]]:
    """The group's share of the batch's loss, and its metrics."""
    mask_GT, new_GT = terms.mask_GT, jnp.where(terms.mask_GT, scores.log_probs, 0)
    old_GT = jnp.where(terms.old_is_new_G[:, None], jax.lax.stop_gradient(new_GT), terms.old_log_probs_GT)
    log_ratio_GT = losses.masked_log_ratio(new_GT, old_GT, mask_GT)
    advantages_G, advantages_GT = _advantages(settings, terms)
    metrics: dict[str, Mean] = {}

    if settings.token_loss:
        old_GT, shapes = jnp.where(mask_GT, old_GT, 0), (mask_GT.shape, (len(mask_GT), 1))
        loss_GT = _hook("token_loss", settings.token_loss, shapes, new_GT, old_GT, advantages_G, mask_GT)
        clipped_GT = jnp.zeros_like(mask_GT)
    else:
        low, high = (settings.clip_low, settings.clip_high) if settings.clip else (1, jnp.inf)
        ratio_GT, off_policy_G1 = losses.token_ratio(settings, log_ratio_GT, mask_GT), terms.off_policy_G[:, None]
        loss_GT, clipped_GT = losses.clipped_loss(ratio_GT, advantages_GT, low, high)
        shaped_GT = losses.shaped_loss(new_GT, advantages_GT, settings.shaping_gamma)
        loss_GT, clipped_GT = jnp.where(off_policy_G1, shaped_GT, loss_GT), clipped_GT & ~off_policy_G1
    metrics["policy/clipped_share"] = _over(mask_GT, clipped_GT)

    rescored_GT = jnp.where(terms.moved_G[:, None], terms.rescored_log_probs_GT, old_GT)
    gap_GT = losses.gap_weight(rescored_GT, terms.sampler_log_probs_GT, terms.gap_cap_G[:, None])
    loss_GT = loss_GT * jnp.where(mask_GT & (terms.gap_cap_G[:, None] > 0), gap_GT, 1)
    loss_GT -= settings.entropy_weight * scores.entropy
    if settings.kl_weight:
        kl_GT = losses.k3_divergence(new_GT, terms.reference_log_probs_GT, mask_GT)
        loss_GT, metrics["policy/kl"] = loss_GT + settings.kl_weight * kl_GT, _over(mask_GT, kl_GT)

    with_ratio_GT, has_advantage = mask_GT & ~terms.off_policy_G[:, None], (advantages_GT != 0).any()
    log_ratio_GT = jax.lax.stop_gradient(log_ratio_GT)
    measured = affinity.measure(log_ratio_GT, advantages_GT, with_ratio_GT, settings.affinity_epsilon)
    gate = jnp.ones(())
    if settings.affinity_lambda:
        gate = measured.affinity
        if settings.gate:
            gate = _hook("gate", settings.gate, ((), (1,)), log_ratio_GT, advantages_G, with_ratio_GT).sum()
        gate = jnp.where(terms.hinted, gate**settings.affinity_lambda, 1)
        metrics["aapo/gate"] = _over(has_advantage & terms.hinted, gate)

    from_sampler_GT, sampled_GT = new_GT - terms.sampler_log_probs_GT, with_ratio_GT & ~terms.supplied_G[:, None]
    moved = affinity.measure(from_sampler_GT, advantages_GT, sampled_GT, settings.affinity_epsilon)
    metrics["hints/affinity"] = _over(
        has_advantage & terms.hinted & (mask_GT.any(-1) & ~terms.supplied_G).any(), moved.affinity
    )
    metrics["policy/sampler_gap"] = _over(terms.fresh_GT, jnp.abs(from_sampler_GT))
    metrics |= {f"aapo/{name}": _over(has_advantage, x) for name, x in measured._asdict().items()}
    return gate * (terms.weight_G * jnp.where(mask_GT, loss_GT, 0).sum(-1)).sum(), metrics


def reward_advantages(settings: LossSettings, rewards_G: jax.Array, judged_G: jax.Array) -> jax.Array:
    function = settings.advantage or (advantages.standardised if settings.divide_by_std else advantages.centred)
    return jnp.where(judged_G, _hook("advantage", function, (rewards_G.shape,), rewards_G, judged_G), 0)


def _advantages(settings: LossSettings, terms: Terms) -> tuple[jax.Array, jax.Array]:
    """Each row's, for the hooks, and each token's. Where the method gave them, a row's is the mean of its tokens'."""
    given_G, given_GT, mask_GT = terms.advantages_given_G, terms.given_advantages_GT, terms.mask_GT
    earned_G = jnp.where(mask_GT.any(-1), reward_advantages(settings, terms.rewards_G, terms.judged_G), 0)
    advantages_G = jnp.where(given_G, given_GT.sum(-1) / jnp.maximum(mask_GT.sum(-1), 1), earned_G)
    return advantages_G, jnp.where(mask_GT, jnp.where(given_G[:, None], given_GT, earned_G[:, None]), 0)


def _hook(name: str, function: Callable[..., Any], shapes: tuple[tuple[int, ...], ...], *arrays: Any) -> jax.Array:
    """Any other shape would be broadcast, and train wrongly in silence."""
    result = jnp.asarray(function(*arrays))
    if result.shape not in shapes:
        wanted = {"token_loss": "a loss for each token", "advantage": "one for each rollout", "gate": "one number"}
        found = "one scalar" if not result.shape else f"the shape {list(result.shape)}"
        raise HintRLError(
            f"loss.{name} ({getattr(function, '__name__', function)}) returned {found}. "
            f"It must return {wanted[name]}, of shape {list(shapes[0])}."
        )
    return result


def _over(counted: jax.Array, values: jax.Array) -> Mean:
    return Mean(jnp.where(counted, values, 0).sum(), counted.sum())
