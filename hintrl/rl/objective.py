"""The loss of one micro-batch, and the jitted programs that score it and accumulate its gradient."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model.decoder import Decoder, Params
from hintrl.parallel.hosts import everywhere
from hintrl.rl import losses
from hintrl.rl.log_probs import chunked_log_probs
from hintrl.rl.losses import LossSettings


@dataclass(frozen=True)
class Policy:
    """The distribution that is trained: the model at the sampling temperature."""

    model: Decoder
    temperature: float
    logit_chunk: int


class Tokens(NamedTuple):
    """P prompts with G responses each. A prompt's last token is the first input of each response."""

    prompt_PU: Any
    prompt_mask_PU: Any
    inputs_PGT: Any
    targets_PGT: Any


class Terms(NamedTuple):
    """What the loss needs beside the new log-probs. A micro-batch adds a leading P to each."""

    mask_GT: Any
    old_log_probs_GT: Any
    reference_log_probs_GT: Any
    gap_weight_GT: Any
    advantages_G: Any
    weight_G: Any
    off_policy_G: Any
    gate: Any  # the factor on this loss, when it is known beforehand
    measure_gate: Any  # these rows are a whole hinted group, so take the gate from them


class Measures(NamedTuple):
    loss: jax.Array
    log_probs: jax.Array
    clipped_tokens: jax.Array
    kl_sum: jax.Array


def group_loss(settings: LossSettings, log_probs_GT: jax.Array, entropy_GT: jax.Array, terms: Terms) -> Measures:
    mask_GT, advantages_G = terms.mask_GT, terms.advantages_G
    log_ratio_GT = losses.masked_log_ratio(log_probs_GT, terms.old_log_probs_GT, mask_GT)
    if settings.token_loss:
        new_GT, old_GT = jnp.where(mask_GT, log_probs_GT, 0), jnp.where(mask_GT, terms.old_log_probs_GT, 0)
        loss_GT, clipped_GT = settings.token_loss(new_GT, old_GT, advantages_G, mask_GT), jnp.zeros_like(mask_GT)
    else:
        ratio_GT = losses.token_ratio(settings, log_ratio_GT, mask_GT)
        low, high = (settings.clip_low, settings.clip_high) if settings.clip else (1, jnp.inf)
        loss_GT, clipped_GT = losses.clipped_loss(ratio_GT, advantages_G, low, high)
        off_policy_G1 = terms.off_policy_G[:, None]
        shaped_GT = losses.shaped_loss(log_probs_GT, advantages_G, settings.shaping_gamma)
        loss_GT, clipped_GT = jnp.where(off_policy_G1, shaped_GT, loss_GT), clipped_GT & ~off_policy_G1
    loss_GT = loss_GT * terms.gap_weight_GT - settings.entropy_weight * entropy_GT

    kl_GT = jnp.zeros_like(loss_GT)
    if settings.kl_weight:
        kl_GT = losses.k3_divergence(log_probs_GT, terms.reference_log_probs_GT, mask_GT)
        loss_GT += settings.kl_weight * kl_GT

    gate = terms.gate
    if settings.affinity_lambda:
        with_ratio_GT = mask_GT & ~terms.off_policy_G[:, None]
        gate = jnp.where(
            terms.measure_gate, losses.group_gate(settings, log_ratio_GT, advantages_G, with_ratio_GT), gate
        )
    loss = gate * (terms.weight_G * jnp.where(mask_GT, loss_GT, 0).sum(-1)).sum()
    return Measures(loss, log_probs_GT, (clipped_GT & mask_GT).sum(), kl_GT.sum())


def _log_probs(policy: Policy, params: Params, tokens: Tokens, with_entropy: bool) -> tuple[jax.Array, jax.Array]:
    apply = functools.partial(policy.model.apply, {"params": params})
    tokens = Tokens(*(policy.model.layout.constrain(x, "batch") for x in tokens))
    hidden_PGTD = apply(tokens.prompt_PU, tokens.prompt_mask_PU, tokens.inputs_PGT, method="respond")
    head = functools.partial(apply, method="logits")
    return chunked_log_probs(
        head, hidden_PGTD, tokens.targets_PGT, policy.temperature, policy.logit_chunk, with_entropy
    )


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def score(policy: Policy, params: Params, tokens: Tokens) -> jax.Array:
    """Log-probs [P, G, T] of the targets, without gradients."""
    return policy.model.layout.constrain(_log_probs(policy, params, tokens, with_entropy=False)[0])


@everywhere
@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def accumulate(
    policy: Policy, settings: LossSettings, params: Params, grads: Params, tokens: Tokens, terms: Terms
) -> tuple[Params, Measures]:
    """Adds one micro-batch's gradient to `grads`. The params that `grads` lacks are frozen."""

    def loss(trained: Params) -> tuple[jax.Array, Measures]:
        log_probs_PGT, entropy_PGT = _log_probs(policy, {**params, **trained}, tokens, settings.entropy_weight != 0)
        measures = jax.vmap(functools.partial(group_loss, settings))(log_probs_PGT, entropy_PGT, terms)
        return measures.loss.sum(), measures

    new_grads, measures = jax.grad(loss, has_aux=True)({name: params[name] for name in grads})
    layout = policy.model.layout
    grads = jax.lax.with_sharding_constraint(jax.tree.map(jnp.add, grads, new_grads), policy.model.shardings(grads))
    return grads, jax.tree.map(layout.constrain, measures)
