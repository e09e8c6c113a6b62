"""Log-probs of the responses in packed buffers. Their logits exist a chunk at a time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.model.decoder import Decoder
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.parallel.layout import Layout
from hintrl.records import Passage
from hintrl.rl.terms import Scores
from hintrl.support import buckets
from hintrl.training.guide import Guide
from hintrl.training.packing import NO_CELL, Buffers, Inputs, Packer, lay_out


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


def read_buffers(
    policy: Policy, params: Params, buffers: Buffers, with_entropy: bool, guide_params: Params | None = None
) -> Scores:
    """Scores [B, T] of the buffers' targets. The entropy and the guide's are 0 unless they are asked for."""
    layout = policy.model.layout
    guide = policy.guide
    buffers = jax.tree.map(lambda x: layout.constrain(jnp.asarray(x), "batch"), buffers)
    hidden_BTD, logits_of = _read(policy.model, params, buffers.inputs)
    guide_hidden_BTD = None
    if guide and guide_params and buffers.guide_inputs:
        guide_hidden_BTD, guide_logits_of = _read(guide.model, guide_params, buffers.guide_inputs)

    def score_chunk(
        targets_BC: jax.Array, own_BC: jax.Array | None, hidden_BCD: jax.Array, guide_hidden_BCD: jax.Array | None
    ) -> Scores:
        temperature = policy.temperature
        temperature_BC1 = temperature if own_BC is None else jnp.where(own_BC > 0, own_BC, temperature)[..., None]
        logits_BCV = logits_of(hidden_BCD) / temperature_BC1
        log_probs_BC = _picked(layout, logits_BCV, targets_BC)
        scores = policy.blank_scores(jnp.zeros_like(log_probs_BC))._replace(log_probs=log_probs_BC)
        if with_entropy:
            scores = scores._replace(entropy=_entropy(logits_BCV))
        if policy.log_entropy:
            untempered_BCV = jax.lax.stop_gradient(logits_BCV) * temperature_BC1
            scores = scores._replace(untempered_entropy=_entropy(untempered_BCV))
        if guide and guide_hidden_BCD is not None:
            guide_logits_BCV = jax.lax.stop_gradient(guide_logits_of(guide_hidden_BCD) / temperature_BC1)
            scores = scores._replace(
                divergence=guide.divergence(logits_BCV, guide_logits_BCV),
                guide_log_probs=_picked(layout, guide_logits_BCV, targets_BC),
            )
        return scores

    response_tokens = (buffers.cells_BT != NO_CELL).sum(-1).max()
    arrays_BT = buffers.targets_BT, buffers.temperatures_BT, hidden_BTD, guide_hidden_BTD
    return _in_chunks(score_chunk, policy.logit_chunk, response_tokens, arrays_BT)


def _read(model: Decoder, params: Params, inputs: Inputs) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """Hidden states [B, T, D], and the function from a chunk of them to its logits."""
    bound = model.bind({"params": params})
    hidden_BTD = bound.read_packed(*inputs)
    head_VD = bound.head()
    if model.layout.platform == "cpu" and len(hidden_BTD) == 1:  # under vmap, a CPU would transpose the head first
        return hidden_BTD, lambda hidden_BCD: model.logits(head_VD, hidden_BCD)

    # With a copy for each shard, the head is gathered once and its gradient summed once, and not for each chunk.
    head_BVD = jnp.broadcast_to(head_VD, (len(hidden_BTD), *head_VD.shape))
    head_BVD = model.layout.constrain(head_BVD, "batch", "vocab")

    def logits_of(hidden_BCD: jax.Array) -> jax.Array:
        return jax.vmap(model.logits)(head_BVD, hidden_BCD)

    return hidden_BTD, logits_of


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _picked(layout: Layout, logits_BCV: jax.Array, targets_BC: jax.Array) -> jax.Array:
    """The targets' log-probs. JAX's own gradient would keep two more arrays of the logits' size."""
    return _picked_forward(layout, logits_BCV, targets_BC)[0]


def _picked_forward(layout: Layout, logits_BCV: jax.Array, targets_BC: jax.Array) -> tuple[jax.Array, Any]:
    if layout.shape.tensor > 1:  # a masked sum, unlike a gather, stays local where the vocabulary is sharded
        picked_BC = jnp.where(_is_target(logits_BCV, targets_BC), logits_BCV, 0).sum(-1)
    else:
        picked_BC = jnp.take_along_axis(logits_BCV, targets_BC[..., None], axis=-1)[..., 0]
    log_mass_BC = jax.nn.logsumexp(logits_BCV, axis=-1)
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


def _in_chunks(function: Callable[..., Scores], chunk: int, needed: jax.Array, arrays_BT: tuple[Any, ...]) -> Scores:
    """The function along T, for the chunks that hold any of the first `needed` tokens. The others give zeros.

    The gradient computes each chunk again but the first, whose intermediate results are kept.
    """
    first_BC = function(*jax.tree.map(lambda x: x[:, :chunk], arrays_BT))
    B, T = arrays_BT[0].shape
    rest = T - chunk
    if rest <= 0:
        return first_BC
    count = buckets.ceil_div(rest, chunk)
    size = buckets.ceil_div(rest, count)

    def split(x_BT: jax.Array) -> jax.Array:
        padding = [(0, 0), (0, count * size - rest)] + [(0, 0)] * (x_BT.ndim - 2)
        padded = jnp.pad(x_BT[:, chunk:], padding)
        return padded.reshape(B, count, size, *x_BT.shape[2:]).swapaxes(0, 1)

    def join(head_BC: jax.Array, later_NBC: jax.Array) -> jax.Array:
        later_BT = later_NBC.swapaxes(0, 1).reshape(B, -1)
        return jnp.concatenate([head_BC, later_BT[:, :rest]], axis=1)

    def zeros(*_: Any) -> Scores:
        return jax.tree.map(lambda x: jnp.zeros((B, size), x.dtype), first_BC)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def if_needed(one: tuple[jax.Array, Any]) -> Scores:
        start, arrays_BC = one
        return jax.lax.cond(start < needed, function, zeros, *arrays_BC)

    starts_N = chunk + size * jnp.arange(count)
    later_NBC = jax.lax.map(if_needed, (starts_N, jax.tree.map(split, arrays_BT)))
    return jax.tree.map(join, first_BC, later_NBC)


@everywhere
@functools.partial(jax.jit, static_argnums=(0, 3))
def score_buffers(
    policy: Policy, params: Params, buffers: Buffers, with_entropy: bool, guide_params: Params | None = None
) -> Scores:
    """The scores of one pass, without gradients."""
    with policy.model.precision():
        scores = read_buffers(policy, params, buffers, with_entropy, guide_params)
    return jax.tree.map(policy.model.layout.constrain, scores)


def score(policy: Policy, packer: Packer, params: Params, passages: Sequence[tuple[Any, ...]]) -> list[np.ndarray]:
    """The log-prob of each token of each `Passage`, or of each (prompt, response)."""
    found = score_fully(policy, packer, params, [Passage(*passage) for passage in passages])
    return [np.asarray(scores.log_probs) for scores in found]


def score_fully(
    policy: Policy,
    packer: Packer,
    params: Params,
    passages: Sequence[Passage],
    with_entropy: bool = False,
    guide_params: Params | None = None,
) -> list[Scores]:
    """The scores of each passage's tokens."""
    placed = []
    cells = 0
    for passage in passages:
        placed.append(passage._replace(prompt=tuple(passage.prompt), cell=cells))
        cells += len(passage.response)

    # Each pass is dispatched before the next is laid out, and none is read until all are under way.
    dispatched = []
    for bins in packer.pack([passage for passage in placed if len(passage.response)]):
        buffers = lay_out(bins)
        dispatched.append((buffers.cells_BT, score_buffers(policy, params, buffers, with_entropy, guide_params)))

    table = jax.tree.map(np.copy, policy.blank_scores(np.zeros(cells, np.float32)))
    for cells_BT, scores in dispatched:
        is_response_BT = cells_BT != NO_CELL
        for column, new_BT in zip(jax.tree.leaves(table), jax.tree.leaves(scores), strict=True):
            column[cells_BT[is_response_BT]] = np.asarray(new_BT)[is_response_BT]
    return [table.at(slice(passage.cell, passage.cell + len(passage.response))) for passage in placed]
