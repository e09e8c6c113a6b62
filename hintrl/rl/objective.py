"""The loss of one group, as [G, T] arrays. It knows nothing of models, buffers or devices."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from hintrl.errors import HintRLError
from hintrl.rl import losses
from hintrl.rl.advantages import group_advantages
from hintrl.rl.affinity import measure_affinity
from hintrl.rl.hooks import check_token_losses, users_advantages
from hintrl.rl.inputs import LossInputs, LossResult, has_advantage, is_gated, loss_inputs, takes_ratio_GT
from hintrl.rl.spec import LossSpec
from hintrl.rl.terms import Scores, Terms
from hintrl.support.plugins import users_code
from hintrl.support.tally import Mean


def builtin_loss(group: LossInputs) -> LossResult:
    """The loss that the config's `loss` keys describe, for each token and with the gate applied; and its metrics."""
    settings = group.settings
    loss_GT, metrics = (group._policy_loss or policy_loss)(group)
    if settings.distils:
        loss_GT += settings.divergence_weight * group.divergence_GT
    loss_GT *= group.gap_weight_GT

    supervised_GT = -settings.supervised_weight * group.log_probs_GT
    loss_GT = jnp.where(group.supervised_G[:, None], supervised_GT, loss_GT)
    if settings.entropy_weight:
        loss_GT -= settings.entropy_weight * group.entropy_GT
    if settings.kl_weight:
        kl_GT = losses.kl_estimate(group.log_probs_GT, group.reference_log_probs_GT)
        loss_GT += settings.kl_weight * kl_GT
        metrics["policy/kl"] = kl_GT

    gate = group.gate
    if settings.affinity_lambda:
        metrics["aapo/gate"] = _mean_over(is_gated(group), gate)
    return gate * loss_GT, metrics


def policy_loss(group: LossInputs) -> LossResult:
    """The term that advantages drive: PPO's or CISPO's, and in an off-policy row the shaped loss."""
    settings = group.settings
    advantages_GT = group.advantages_GT
    ratio_GT = group.ratio_GT
    if settings.ratio == "sequence":
        ratio_GT = jnp.exp(losses.sequence_log_ratio(group.log_ratio_GT, group.mask_GT))
    low = settings.clip_low if settings.clip else 1
    high = settings.clip_high if settings.clip else jnp.inf

    if settings.objective == "cispo":
        loss_GT = losses.cispo_loss(group.log_probs_GT, ratio_GT, advantages_GT, high=high)
        clipped_GT = ratio_GT > 1 + high
    else:
        loss_GT = losses.clipped_loss(ratio_GT, advantages_GT, low=low, high=high, dual=settings.dual_clip)
        clipped_gain_GT = (advantages_GT > 0) & (ratio_GT > 1 + high)
        beyond_bounds_GT = (ratio_GT < 1 - low) | (ratio_GT > (settings.dual_clip or jnp.inf))
        clipped_GT = clipped_gain_GT | ((advantages_GT < 0) & beyond_bounds_GT)

    off_policy_G1 = group.off_policy_G[:, None]
    shaped_GT = losses.shaped_loss(group.log_probs_GT, advantages_GT, gamma=settings.shaping_gamma)
    return jnp.where(off_policy_G1, shaped_GT, loss_GT), {"policy/clipped_share": clipped_GT & ~off_policy_G1}


def reward_advantages(settings: LossSpec, rewards_G: jax.Array, judged_G: jax.Array) -> jax.Array:
    """What each rollout's reward earns it within its group."""
    if settings.advantage:
        return users_advantages(settings.advantage, rewards_G, judged_G)
    return group_advantages(rewards_G, judged_G, divide_by_std=settings.divide_by_std)


def group_loss(settings: LossSpec, scores: Scores, terms: Terms) -> tuple[jax.Array, dict[str, Mean]]:
    """The group's share of the batch's loss, and its metrics."""
    group = loss_inputs(settings, scores, terms)
    loss_GT, metrics = token_losses(group)
    loss_G = jnp.where(group.mask_GT, loss_GT, 0).sum(-1)
    return (terms.weight_G * loss_G).sum(), {**_diagnostics(group, scores, terms.fresh_GT), **metrics}


def token_losses(group: LossInputs) -> tuple[jax.Array, dict[str, Mean]]:
    """Each token's loss, from the user's function if there is one, and that function's metrics as means."""
    function = group.settings.function or builtin_loss
    with users_code("The loss"):
        result: Any = function(group)
    has_metrics = isinstance(result, tuple) and len(result) == 2
    loss_GT, metrics = result if has_metrics else (result, {})
    if not isinstance(metrics, Mapping) or not hasattr(loss_GT, "shape"):
        raise HintRLError("loss.function must return a loss for each token, or that and a dict of metrics.")
    check_token_losses("function", function, loss_GT, group)

    means = {}
    for name, value in metrics.items():
        logged_as = name if "/" in name else f"loss/{name}"
        means[logged_as] = _as_mean(name, value, group.mask_GT)
    return loss_GT, means


def _as_mean(name: str, value: Any, mask_GT: jax.Array) -> Mean:
    """The mean over the tokens, the rows or the group, as the value's shape says, of those that take a loss."""
    if isinstance(value, Mean):
        return value
    for counted in (mask_GT, mask_GT.any(-1), mask_GT.any()):
        if jnp.shape(value) == counted.shape:
            return _mean_over(counted, value)
    raise HintRLError(f"The loss's metric {name} has the shape {jnp.shape(value)}: not [G, T], [G] or a scalar.")


def _diagnostics(group: LossInputs, scores: Scores, fresh_GT: jax.Array) -> dict[str, Mean]:
    """What is logged under any loss."""
    epsilon = group.settings.affinity_epsilon
    with_ratio_GT = takes_ratio_GT(group)
    against_old = measure_affinity(group.log_ratio_GT, group.advantages_GT, with_ratio_GT, epsilon=epsilon)
    metrics = {f"aapo/{name}": _mean_over(has_advantage(group), x) for name, x in against_old._asdict().items()}

    sampled_G = group.mask_GT.any(-1) & ~group.supplied_G
    from_sampler_GT = group.log_probs_GT - group.sampler_log_probs_GT
    measured_GT = with_ratio_GT & sampled_G[:, None]
    against_sampler = measure_affinity(from_sampler_GT, group.advantages_GT, measured_GT, epsilon=epsilon)
    metrics["hints/affinity"] = _mean_over(is_gated(group) & sampled_G.any(), against_sampler.affinity)
    metrics["policy/sampler_gap"] = _mean_over(fresh_GT, jnp.abs(from_sampler_GT))

    def over_rows(rows_G: jax.Array, x_GT: jax.Array) -> Mean:
        return _mean_over(group.mask_GT & rows_G[:, None], x_GT)

    metrics["supervised/loss"] = over_rows(group.supervised_G, -group.log_probs_GT)
    metrics["distil/divergence"] = over_rows(group.taught_G & group.settings.distils, group.divergence_GT)
    if scores.untempered_entropy is not None:
        metrics["trainer_entropy/hinted"] = over_rows(group.hinted_G, scores.untempered_entropy)
        metrics["trainer_entropy/unhinted"] = over_rows(~group.hinted_G, scores.untempered_entropy)
    return metrics


def _mean_over(counted: jax.Array, values: jax.Array) -> Mean:
    return Mean(jnp.where(counted, values, 0).sum(), counted.sum())
