"""The loss of one group, as [G, T] arrays. It knows nothing of models, buffers or devices."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hintrl.errors import HintRLError
from hintrl.rl import losses
from hintrl.rl.advantages import group_advantages
from hintrl.rl.affinity import aapo_gate, measure_affinity
from hintrl.rl.settings import LossSettings
from hintrl.rl.terms import Scores, Terms
from hintrl.support.plugins import users_code


class Mean(NamedTuple):
    """A metric that can be pooled over groups and updates. `float` gives its value, or NaN if nothing was counted."""

    total: Any
    count: Any

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __float__(self) -> float:
        return float(self.total) / float(self.count) if self.count else float("nan")


@dataclass(frozen=True)
class LossInputs:
    """One group, as a loss sees it. The log-probs, the entropy and the divergence carry a gradient. Padding holds 0."""

    log_probs_GT: jax.Array  # of the weights that are being trained, under the prompt that is trained
    old_log_probs_GT: jax.Array  # what the ratio is taken against
    sampler_log_probs_GT: jax.Array  # under the prompt that was sampled; 0 in a supplied row
    reference_log_probs_GT: jax.Array  # of the initial model
    entropy_GT: jax.Array
    divergence_GT: jax.Array  # from the teacher, over the vocabulary; 0 in a row that is not taught
    teacher_log_probs_GT: jax.Array  # likewise
    tokens_GT: jax.Array
    mask_GT: jax.Array
    advantages_GT: jax.Array
    gap_weight_GT: jax.Array  # corrects for the gap between sampler and trainer; 1 where that is off
    rewards_G: jax.Array
    hinted_G: jax.Array  # sampled with a hint or a prefix
    supplied_G: jax.Array
    off_policy_G: jax.Array
    taught_G: jax.Array
    supervised_G: jax.Array
    step: jax.Array  # from 1
    data: Mapping[str, jax.Array]  # [G, T] each, from `Rollout.with_data`; 0 in a row without
    settings: LossSettings = field(repr=False)

    @property
    def options(self) -> SimpleNamespace:
        return SimpleNamespace(**dict(self.settings.options))

    @property
    def log_ratio_GT(self) -> jax.Array:
        return self.log_probs_GT - self.old_log_probs_GT

    @property
    def ratio_GT(self) -> jax.Array:
        return jnp.exp(self.log_ratio_GT)

    @property
    def advantages_G(self) -> jax.Array:
        """The mean over each rollout's tokens."""
        first_G1 = self.advantages_GT[:, :1]  # measured from this, equal ones give it exactly
        spread_G = jnp.where(self.mask_GT, self.advantages_GT - first_G1, 0).sum(-1)
        return first_G1[:, 0] + spread_G / jnp.maximum(self.mask_GT.sum(-1), 1)

    @property
    def gate(self) -> jax.Array:
        """AAPO's factor on a hinted group's loss, as the config sets it. It is 1 for any other group."""
        settings = self.settings
        if not settings.affinity_lambda:
            return jnp.ones(())
        log_ratio_GT, mask_GT = jax.lax.stop_gradient(self.log_ratio_GT), self.mask_GT & ~self.off_policy_G[:, None]
        if settings.gate:
            gate = _hook("gate", settings.gate, ((), (1,)), log_ratio_GT, self.advantages_G, mask_GT).sum()
        else:
            gate = aapo_gate(log_ratio_GT, self.advantages_GT, mask_GT, epsilon=settings.affinity_epsilon)
        return jnp.where(self.hinted_G.any(), gate**settings.affinity_lambda, 1)

    def replace(self, **fields: Any) -> "LossInputs":
        return dataclasses.replace(self, **fields)


def builtin_loss(group: LossInputs) -> tuple[jax.Array, dict[str, Any]]:
    """The loss that the config's `loss` keys describe, for each token and with the gate applied; and its metrics."""
    settings, mask_GT, advantages_GT = group.settings, group.mask_GT, group.advantages_GT
    metrics: dict[str, Any] = {}
    if settings.token_loss:
        arrays = group.log_probs_GT, group.old_log_probs_GT, group.advantages_G, mask_GT
        loss_GT = _hook("token_loss", settings.token_loss, (mask_GT.shape, (len(mask_GT), 1)), *arrays)
    else:
        by_sequence, off_policy_G1 = settings.ratio == "sequence", group.off_policy_G[:, None]
        ratio_GT = jnp.exp(losses.sequence_log_ratio(group.log_ratio_GT, mask_GT)) if by_sequence else group.ratio_GT
        low, high = (settings.clip_low, settings.clip_high) if settings.clip else (1, jnp.inf)
        if settings.objective == "cispo":
            loss_GT = losses.cispo_loss(group.log_probs_GT, ratio_GT, advantages_GT, high=high)
            outside_GT = ratio_GT > 1 + high
        else:
            loss_GT = losses.clipped_loss(ratio_GT, advantages_GT, low=low, high=high, dual=settings.dual_clip)
            outside_GT = ((ratio_GT > 1 + high) & (advantages_GT > 0)) | ((ratio_GT < 1 - low) & (advantages_GT < 0))
            outside_GT |= (ratio_GT > (settings.dual_clip or jnp.inf)) & (advantages_GT < 0)
        metrics["policy/clipped_share"] = outside_GT & ~off_policy_G1
        shaped_GT = losses.shaped_loss(group.log_probs_GT, advantages_GT, gamma=settings.shaping_gamma)
        loss_GT = jnp.where(off_policy_G1, shaped_GT, loss_GT)

    if "none" not in (settings.teacher, settings.divergence):
        loss_GT += settings.divergence_weight * group.divergence_GT
    supervised_GT = -settings.supervised_weight * group.log_probs_GT
    loss_GT = jnp.where(group.supervised_G[:, None], supervised_GT, loss_GT * group.gap_weight_GT)
    if settings.entropy_weight:
        loss_GT -= settings.entropy_weight * group.entropy_GT
    if settings.kl_weight:
        metrics["policy/kl"] = losses.kl_estimate(group.log_probs_GT, group.reference_log_probs_GT)
        loss_GT += settings.kl_weight * metrics["policy/kl"]
    gate = group.gate
    if settings.affinity_lambda:
        metrics["aapo/gate"] = _over((advantages_GT != 0).any() & group.hinted_G.any(), gate)
    return gate * loss_GT, metrics


def group_loss(settings: LossSettings, scores: Scores, terms: Terms) -> tuple[jax.Array, dict[str, Mean]]:
    """The group's share of the batch's loss, and its metrics."""
    group = loss_inputs(settings, scores, terms)
    loss_GT, metrics = token_losses(group)
    total = (terms.weight_G * jnp.where(group.mask_GT, loss_GT, 0).sum(-1)).sum()
    if scores.untempered_entropy is not None:
        for kind, rows_G in {"hinted": group.hinted_G, "unhinted": ~group.hinted_G}.items():
            metrics[f"trainer_entropy/{kind}"] = _over(group.mask_GT & rows_G[:, None], scores.untempered_entropy)
    return total, {**_diagnostics(group, terms.fresh_GT), **metrics}


def loss_inputs(settings: LossSettings, scores: Scores, terms: Terms) -> LossInputs:
    def masked(x_GT: jax.Array) -> jax.Array:
        """Before any `exp`: an overflow in padding would make the gradient NaN."""
        return jnp.where(terms.mask_GT, x_GT, 0)

    def taught(x_GT: jax.Array | None) -> jax.Array:
        return masked(jnp.where(terms.taught_G[:, None], 0.0 if x_GT is None else x_GT, 0))

    new_GT = masked(scores.log_probs)
    old_GT = masked(jnp.where(terms.old_is_new_G[:, None], jax.lax.stop_gradient(new_GT), terms.old_log_probs_GT))
    earned_G1 = reward_advantages(settings, terms.rewards_G, terms.judged_G)[:, None]
    rescored_GT = jnp.where(terms.moved_G[:, None], terms.rescored_log_probs_GT, old_GT)
    gap_GT = jnp.minimum(jnp.exp(rescored_GT - terms.sampler_log_probs_GT), terms.gap_cap_G[:, None])
    return LossInputs(
        log_probs_GT=new_GT,
        old_log_probs_GT=old_GT,
        reference_log_probs_GT=masked(terms.reference_log_probs_GT),
        entropy_GT=masked(scores.entropy),
        divergence_GT=taught(scores.divergence),
        teacher_log_probs_GT=taught(scores.teacher_log_probs),
        advantages_GT=masked(jnp.where(terms.advantages_given_G[:, None], terms.given_advantages_GT, earned_G1)),
        gap_weight_GT=jnp.where(terms.mask_GT & (terms.gap_cap_G[:, None] > 0), gap_GT, 1),
        settings=settings,
        **{name: getattr(terms, name) for name in _AS_THEY_ARE},
    )


_AS_THEY_ARE = [
    *("sampler_log_probs_GT", "tokens_GT", "mask_GT", "rewards_G", "hinted_G", "supplied_G", "off_policy_G"),
    *("taught_G", "supervised_G", "step", "data"),
]


def token_losses(group: LossInputs) -> tuple[jax.Array, dict[str, Mean]]:
    """From the user's loss, if there is one. A metric is averaged over the live tokens, rows or groups."""
    function, mask_GT = group.settings.function or builtin_loss, group.mask_GT
    with users_code("The loss"):
        result = function(group)
    loss_GT, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, Mapping) or not hasattr(loss_GT, "shape"):
        raise HintRLError("loss.function must return a loss for each token, or that and a dict of metrics.")
    _check_shape("function", function, (mask_GT.shape, (len(mask_GT), 1)), loss_GT)
    live = {mask.shape: mask for mask in (mask_GT, mask_GT.any(-1), mask_GT.any())}
    pooled = {}
    for name, value in metrics.items():
        if not isinstance(value, Mean) and jnp.shape(value) not in live:
            raise HintRLError(
                f"The loss's metric {name} has the shape {jnp.shape(value)}: not [G, T], [G] or a scalar."
            )
        pooled[name if "/" in name else f"loss/{name}"] = (
            value if isinstance(value, Mean) else _over(live[jnp.shape(value)], value)
        )
    return loss_GT, pooled


def reward_advantages(settings: LossSettings, rewards_G: jax.Array, judged_G: jax.Array) -> jax.Array:
    if not settings.advantage:
        return group_advantages(rewards_G, judged_G, divide_by_std=settings.divide_by_std)
    return jnp.where(judged_G, _hook("advantage", settings.advantage, (rewards_G.shape,), rewards_G, judged_G), 0)


def _diagnostics(group: LossInputs, fresh_GT: jax.Array) -> dict[str, Mean]:
    """What is logged under any loss."""
    advantages_GT, epsilon = group.advantages_GT, group.settings.affinity_epsilon
    with_ratio_GT, has_advantage = group.mask_GT & ~group.off_policy_G[:, None], (advantages_GT != 0).any()
    drift = measure_affinity(group.log_ratio_GT, advantages_GT, with_ratio_GT, epsilon=epsilon)
    from_sampler_GT, sampled_G = (
        group.log_probs_GT - group.sampler_log_probs_GT,
        group.mask_GT.any(-1) & ~group.supplied_G,
    )
    moved = measure_affinity(from_sampler_GT, advantages_GT, with_ratio_GT & sampled_G[:, None], epsilon=epsilon)
    return {
        **{f"aapo/{name}": _over(has_advantage, x) for name, x in drift._asdict().items()},
        "hints/affinity": _over(has_advantage & group.hinted_G.any() & sampled_G.any(), moved.affinity),
        "policy/sampler_gap": _over(fresh_GT, jnp.abs(from_sampler_GT)),
        "supervised/loss": _over(group.mask_GT & group.supervised_G[:, None], -group.log_probs_GT),
        "distil/divergence": _over(
            group.mask_GT & group.taught_G[:, None] & (group.settings.divergence != "none"), group.divergence_GT
        ),
    }


def _hook(name: str, function: Callable[..., Any], shapes: tuple[tuple[int, ...], ...], *arrays: Any) -> jax.Array:
    with users_code(f"loss.{name}"):
        result = jnp.asarray(function(*arrays))
    _check_shape(name, function, shapes, result)
    return result


def _check_shape(name: str, function: Callable[..., Any], shapes: tuple[tuple[int, ...], ...], result: Any) -> None:
    """Any other shape would be broadcast, and train wrongly in silence."""
    if result.shape not in shapes:
        wanted = {"advantage": "one for each rollout", "gate": "one number"}.get(name, "a loss for each token")
        found = "one scalar" if not result.shape else f"the shape {list(result.shape)}"
        raise HintRLError(
            f"loss.{name} ({getattr(function, '__name__', function)}) returned {found}. "
            f"It must return {wanted}, of shape {list(shapes[0])}."
        )


def _over(counted: jax.Array, values: jax.Array) -> Mean:
    return Mean(jnp.where(counted, values, 0).sum(), counted.sum())
