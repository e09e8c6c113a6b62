"""The trained distribution, and its scores of tokens from their hidden states. Logits exist a chunk at a time."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model.decoder import Decoder
from hintrl.model.fusion import computed_once
from hintrl.parallel.layout import Layout
from hintrl.rl.terms import Scores
from hintrl.support import buckets
from hintrl.training.guide import Guide


@dataclass(frozen=True)
class Policy:
    """The distribution that is trained: the model at the sampling temperature."""

    model: Decoder
    temperature: float
    logit_chunk: int
    guide: Guide | None = None
    log_entropy: bool = False

    def blank_scores(self, blank: Any) -> Scores:
        """Scores with `blank` in each field that this policy's passes fill."""
        return Scores(
            log_probs=blank,
            entropy=blank,
            divergence=blank if self.guide else None,
            guide_log_probs=blank if self.guide else None,
            untempered_entropy=blank if self.log_entropy else None,
        )


class Predictions(NamedTuple):
    """What the scores of a buffer's tokens, or of a chunk of them, follow from."""

    hidden_BTD: jax.Array
    targets_BT: jax.Array
    temperatures_BT: jax.Array | None
    guide_hidden_BTD: jax.Array | None


class OutputHeads(NamedTuple):
    own_VD: jax.Array
    guide_VD: jax.Array | None


def scores_of(
    policy: Policy, with_entropy: bool, heads: OutputHeads, predictions: Predictions, needed: jax.Array
) -> Scores:
    """Scores [B, T]. Chunks that hold none of the first `needed` tokens are skipped, and give zeros."""
    T = predictions.targets_BT.shape[1]
    if policy.logit_chunk >= T:
        logits_BTV = policy.model.logits(heads.own_VD, predictions.hidden_BTD)
        return _from_logits(policy, with_entropy, heads, predictions, logits_BTV)
    chunk = buckets.ceil_div(T, buckets.ceil_div(T, policy.logit_chunk))

    def padded(x_BT: jax.Array) -> jax.Array:
        return jnp.pad(x_BT, [(0, 0), (0, -T % chunk)] + [(0, 0)] * (x_BT.ndim - 2))

    chunks = buckets.ceil_div(needed, chunk)
    scores = _in_chunks(policy, with_entropy, chunk, heads, jax.tree.map(padded, predictions), chunks)
    return jax.tree.map(lambda x_BT: x_BT[:, :T], scores)


def _from_logits(
    policy: Policy, with_entropy: bool, heads: OutputHeads, predictions: Predictions, untempered_BCV: jax.Array
) -> Scores:
    layout = policy.model.layout
    guide = policy.guide
    _, targets_BC, own_BC, guide_hidden_BCD = predictions
    temperature = policy.temperature
    temperature_BC1 = temperature if own_BC is None else jnp.where(own_BC > 0, own_BC, temperature)[..., None]
    logits_BCV = layout.constrain(untempered_BCV, "batch", None, "vocab") / temperature_BC1

    log_probs_BC = _picked(layout, logits_BCV, targets_BC)
    scores = policy.blank_scores(jnp.zeros_like(log_probs_BC))._replace(log_probs=log_probs_BC)
    if with_entropy:
        scores = scores._replace(entropy=_entropy(logits_BCV))
    if policy.log_entropy:
        scores = scores._replace(untempered_entropy=_entropy(jax.lax.stop_gradient(untempered_BCV)))
    if guide and guide_hidden_BCD is not None:
        guide_logits_BCV = guide.model.logits(heads.guide_VD, guide_hidden_BCD) / temperature_BC1
        scores = scores._replace(
            divergence=guide.divergence(logits_BCV, guide_logits_BCV),
            guide_log_probs=_picked(layout, guide_logits_BCV, targets_BC),
        )
    return scores


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _in_chunks(
    policy: Policy, with_entropy: bool, size: int, heads: OutputHeads, predictions: Predictions, chunks: jax.Array
) -> Scores:
    """The scores of the first `chunks` chunks of `size` tokens.

    It has a gradient of its own, since JAX cannot differentiate a loop whose length is not fixed. A `cond` for each
    chunk could skip it too, but XLA then gathers every shard's logits on every device.
    """

    def add_chunk(number: jax.Array, scores_BT: Scores) -> Scores:
        chunk = _chunk_of(predictions, number, size)
        logits_BCV = policy.model.logits(heads.own_VD, chunk.hidden_BTD)
        return _with_chunk(scores_BT, _from_logits(policy, with_entropy, heads, chunk, logits_BCV), number, size)

    zeros_BT = policy.model.layout.constrain(jnp.zeros(predictions.targets_BT.shape), "batch")
    return jax.lax.fori_loop(0, chunks, add_chunk, policy.blank_scores(zeros_BT))


def _in_chunks_forward(policy: Policy, with_entropy: bool, size: int, *arrays: Any) -> tuple[Scores, Any]:
    return _in_chunks.fun(policy, with_entropy, size, *arrays), arrays


def _in_chunks_backward(policy: Policy, with_entropy: bool, size: int, kept: Any, d_scores: Scores) -> tuple[Any, ...]:
    """Each shard sums the head's gradient over its own chunks, in float32. The shards' sums are added once."""
    heads, predictions, chunks = kept
    model = policy.model

    def add_chunk(number: jax.Array, so_far: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        d_head_BVD, d_hidden_BTD = so_far
        chunk = _chunk_of(predictions, number, size)
        logits_BCV, to_hidden = jax.vjp(functools.partial(model.logits, heads.own_VD), chunk.hidden_BTD)
        _, to_logits = jax.vjp(functools.partial(_from_logits, policy, with_entropy, heads, chunk), logits_BCV)
        (d_logits_BCV,) = to_logits(_chunk_of(d_scores, number, size))
        (d_hidden_BCD,) = to_hidden(d_logits_BCV)
        rounded_BCV = d_logits_BCV.astype(model.dtype)
        d_head_BVD += jnp.einsum("bcv,bcd->bvd", rounded_BCV, chunk.hidden_BTD, preferred_element_type=jnp.float32)
        return d_head_BVD, _with_chunk(d_hidden_BTD, d_hidden_BCD, number, size)

    B = len(predictions.hidden_BTD)
    zeros_BVD = model.layout.constrain(jnp.zeros((B, *heads.own_VD.shape)), "batch", "vocab")
    zeros_BTD = model.layout.constrain(jnp.zeros_like(predictions.hidden_BTD), "batch")
    d_head_BVD, d_hidden_BTD = jax.lax.fori_loop(0, chunks, add_chunk, (zeros_BVD, zeros_BTD))
    d_head_VD = jax.lax.reduce_sum(d_head_BVD.astype(model.dtype), axes=(0,))
    return OutputHeads(d_head_VD, None), Predictions(d_hidden_BTD, None, None, None), None  # type: ignore[arg-type]


_in_chunks.defvjp(_in_chunks_forward, _in_chunks_backward)


def _chunk_of(arrays_BT: Any, number: jax.Array, size: int) -> Any:
    return jax.tree.map(lambda x_BT: jax.lax.dynamic_slice_in_dim(x_BT, number * size, size, axis=1), arrays_BT)


def _with_chunk(arrays_BT: Any, arrays_BC: Any, number: jax.Array, size: int) -> Any:
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=number * size, axis=1)
    return jax.tree.map(write, arrays_BT, arrays_BC)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _picked(layout: Layout, logits_BCV: jax.Array, targets_BC: jax.Array) -> jax.Array:
    """The targets' log-probs. JAX's own gradient would keep two more arrays of the logits' size."""
    return _picked_forward(layout, logits_BCV, targets_BC)[0]


def _picked_forward(layout: Layout, logits_BCV: jax.Array, targets_BC: jax.Array) -> tuple[jax.Array, Any]:
    if layout.shape.tensor > 1:  # a masked sum, unlike a gather, stays local where the vocabulary is sharded
        picked_BC = jnp.where(_is_target(logits_BCV, targets_BC), logits_BCV, 0).sum(-1)
    else:
        picked_BC = jnp.take_along_axis(logits_BCV, targets_BC[..., None], axis=-1)[..., 0]
    peak_BC = logits_BCV.max(-1)
    log_mass_BC = peak_BC + jnp.log(computed_once(jnp.exp, logits_BCV - peak_BC[..., None]).sum(-1))
    return picked_BC - log_mass_BC, (logits_BCV, targets_BC, log_mass_BC)


def _picked_backward(layout: Layout, kept: Any, d_BC: jax.Array) -> tuple[jax.Array, None]:
    logits_BCV, targets_BC, log_mass_BC = kept
    probs_BCV = jnp.exp(logits_BCV - log_mass_BC[..., None])
    return d_BC[..., None] * (_is_target(logits_BCV, targets_BC) - probs_BCV), None


_picked.defvjp(_picked_forward, _picked_backward)


def _is_target(logits_BCV: jax.Array, targets_BC: jax.Array) -> jax.Array:
    return jnp.arange(logits_BCV.shape[-1]) == targets_BC[..., None]


def _entropy(logits_BCV: jax.Array) -> jax.Array:
    log_probs_BCV = logits_BCV - jax.nn.logsumexp(logits_BCV, axis=-1)[..., None]
    return -(jnp.exp(log_probs_BCV) * log_probs_BCV).sum(-1)
