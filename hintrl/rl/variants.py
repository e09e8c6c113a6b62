"""The presets' own losses and advantages. Each is written as a user's would be."""

import jax
import jax.numpy as jnp

from hintrl.methods.declarations import loss
from hintrl.rl.advantages import centred
from hintrl.rl.inputs import LossInputs, LossResult
from hintrl.rl.objective import builtin_loss
from hintrl.support.options import option


def maxrl(rewards_G: jax.Array, valid_G: jax.Array) -> jax.Array:
    """(R - mean) / (mean + 1e-6) (arXiv 2602.02710). It is meant for rewards of 0 or 1."""
    mean = jnp.where(valid_G, rewards_G, 0).sum() / jnp.maximum(valid_G.sum(), 1)
    return centred(rewards_G, valid_G) / (jnp.abs(mean) + 1e-6)


@loss(zero_without_advantage=True, rowwise=True, ratio_cap=option(2.0, above=0))
def sdpo(group: LossInputs) -> LossResult:
    """The divergence, weighted by the capped ratio (arXiv 2601.20802)."""
    weight_GT = jax.lax.stop_gradient(jnp.minimum(group.ratio_GT, group.options.ratio_cap))
    return builtin_loss(group.replace(divergence_GT=weight_GT * group.divergence_GT))


@loss(
    zero_without_advantage=True,
    rowwise=True,
    mix=option(0.5, at_most=1),
    fading_steps=option(60),
    weight_clip=option(0.2),
)
def rlsd(group: LossInputs) -> LossResult:
    """Each token's advantage grows where the teacher agrees with its sign (arXiv 2604.03128)."""
    options = group.options
    advantages_GT = group.advantages_GT
    evidence_GT = jax.lax.stop_gradient(group.teacher_log_probs_GT - group.log_probs_GT) * group.taught_G[:, None]
    weight_GT = jnp.clip(
        jnp.exp(jnp.sign(advantages_GT) * evidence_GT), 1 - options.weight_clip, 1 + options.weight_clip
    )
    mix = options.mix * (jnp.maximum(1 - (group.step - 1) / options.fading_steps, 0) if options.fading_steps else 1)
    return builtin_loss(group.replace(advantages_GT=advantages_GT * (1 - mix + mix * weight_GT)))


@loss(zero_without_advantage=True, rowwise=True)
def distil(group: LossInputs) -> LossResult:
    """A token's advantage is log T - log p: one sample of the reverse KL."""
    advantages_GT = (group.teacher_log_probs_GT - group.sampler_log_probs_GT) * group.taught_G[:, None]
    loss_GT, metrics = builtin_loss(group.replace(advantages_GT=advantages_GT))
    return loss_GT, {**metrics, "distil/sampled_kl": -advantages_GT}


@loss(zero_without_advantage=True, rowwise=True, weight=option(0.01), sharpness=option(5.0))
def sdar(group: LossInputs) -> LossResult:
    """Adds sigmoid(sharpness d) d to each token's loss, with d = log T - log p (arXiv 2605.15155).

    The gate has no gradient. It is near 1 where the hint makes a token likelier, and near 0 where less likely.
    """
    loss_GT, metrics = builtin_loss(group)
    gap_GT = (jax.lax.stop_gradient(group.teacher_log_probs_GT) - group.log_probs_GT) * group.taught_G[:, None]
    gate_GT = jax.lax.stop_gradient(jax.nn.sigmoid(group.options.sharpness * gap_GT))
    term_GT = gate_GT * gap_GT
    return loss_GT + group.options.weight * term_GT, {**metrics, "distil/gated_gap": term_GT}


@loss(zero_without_advantage=True, rowwise=True, least_weight=option(0.01, at_most=1))
def oc_grpo(group: LossInputs) -> LossResult:
    """A hinted token's advantage is multiplied by clip(p_old(y | q) / p_old(y | q+h), 0.01, 1) (arXiv 2607.19313)."""
    # The gap's weight takes a stale token from the weights that sampled it to the old ones.
    with_hint_GT = group.sampler_log_probs_GT + jnp.log(group.gap_weight_GT)
    correction_GT = jnp.clip(jnp.exp(group.old_log_probs_GT - with_hint_GT), group.options.least_weight, 1)
    weight_GT = jnp.where(group.hinted_G[:, None], correction_GT, 1)
    loss_GT, metrics = builtin_loss(group.replace(advantages_GT=weight_GT * group.advantages_GT))
    return loss_GT, {**metrics, "correction": weight_GT}


@loss(zero_without_advantage=True, rowwise=True)
def hatch(group: LossInputs) -> LossResult:
    """A hinted rollout's advantage is multiplied by the weight that the method gave it (arXiv 2609.34975)."""
    weight_GT = jnp.where(group.hinted_G[:, None], group.data["weight"], 1)
    return builtin_loss(group.replace(advantages_GT=weight_GT * group.advantages_GT))
