"""Log-probs of the responses in packed buffers. Their logits exist a chunk at a time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.learning.packing import NO_CELL, Buffers, Entry, Inputs, Packer, lay_out
from hintrl.learning.teacher import Teaching
from hintrl.model.decoder import Decoder
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.parallel.layout import Layout
from hintrl.rl.terms import Scores


@dataclass(frozen=True)
class Policy:
    """The distribution that is trained: the model at the sampling temperature."""

    model: Decoder
    temperature: float
    logit_chunk: int
    teaching: Teaching | None = None
    log_entropy: bool = False

    def blank_scores(self, blank: jax.Array) -> Scores:
        """`blank` in each field that its passes fill."""
        taught = blank if self.teaching else None
        return Scores(blank, blank, taught, taught, blank if self.log_entropy else None)


def read_buffers(
    policy: Policy, params: Params, buffers: Buffers, with_entropy: bool, teacher: Params | None = None
) -> Scores:
    """Scores [B, T] of the buffers' targets. The entropy and the teacher's are 0 unless they are asked for."""
    model, teaching = policy.model, policy.teaching
    buffers = jax.tree.map(lambda x: model.layout.constrain(jnp.asarray(x), "batch"), buffers)
    hidden_BTD, logits_of = _read(model, params, Inputs(*buffers[:3]), policy.temperature)
    teacher_hidden: list[jax.Array] = []
    if teaching and teacher and buffers.teacher:
        *teacher_hidden, teacher_logits_of = _read(teaching.model, teacher, buffers.teacher, policy.temperature)

    def score_chunk(targets_BC: jax.Array, hidden_BCD: jax.Array, *teacher_BCD: jax.Array) -> Scores:
        logits_BCV = logits_of(hidden_BCD)
        log_probs_BC = _picked(model.layout, logits_BCV, targets_BC)
        scores = policy.blank_scores(jnp.zeros_like(log_probs_BC))._replace(log_probs=log_probs_BC)
        if with_entropy:
            scores = scores._replace(entropy=_entropy(logits_BCV))
        if policy.log_entropy:
            untempered_BCV = jax.lax.stop_gradient(logits_BCV) * policy.temperature
            scores = scores._replace(untempered_entropy=_entropy(untempered_BCV))
        if not (teaching and teacher_BCD):
            return scores
        teacher_BCV = jax.lax.stop_gradient(teacher_logits_of(*teacher_BCD))
        divergence_BC = teaching.divergence(logits_BCV, teacher_BCV)
        return scores._replace(
            divergence=divergence_BC, teacher_log_probs=_picked(model.layout, teacher_BCV, targets_BC)
        )

    responses = (buffers.cells_BT != NO_CELL).sum(-1).max()
    return in_chunks(score_chunk, policy.logit_chunk, responses, buffers.targets_BT, hidden_BTD, *teacher_hidden)


def _read(
    model: Decoder, params: Params, inputs: Inputs, temperature: float
) -> tuple[jax.Array, Callable[..., jax.Array]]:
    """Hidden states [B, T, D], and the function from a chunk of them to its logits."""
    apply = functools.partial(model.apply, {"params": params})
    hidden_BTD, head_VD = apply(*inputs, method="read_packed"), apply(method="head")
    # With a copy for each shard, the head is gathered once and its gradient summed once, and not for each chunk.
    head_BVD = model.layout.constrain(jnp.broadcast_to(head_VD, (len(hidden_BTD), *head_VD.shape)), "batch", "vocab")
    return hidden_BTD, lambda hidden_BCD: jax.vmap(model.logits)(head_BVD, hidden_BCD) / temperature


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _picked(layout: Layout, logits_BCV: jax.Array, targets_BC: jax.Array) -> jax.Array:
    """The targets' log-probs. JAX's own gradient would keep two more arrays of the logits' size."""
    return _picked_forward(layout, logits_BCV, targets_BC)[0]


def _picked_forward(layout: Layout, logits_BCV: jax.Array, targets_BC: jax.Array) -> tuple[jax.Array, Any]:
    if layout.mesh.shape["tensor"] > 1:  # a masked sum, unlike a gather, stays local where the vocabulary is sharded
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


def in_chunks(function: Callable[..., Scores], chunk: int, needed: jax.Array, *arrays_BT: jax.Array) -> Scores:
    """Applies `function` along T, to the chunks that hold any of the first `needed` tokens. The others give zeros.

    The gradient computes each chunk again but the first, whose intermediate results are kept.
    """
    first = function(*(x[:, :chunk] for x in arrays_BT))
    if (rest := arrays_BT[0].shape[1] - chunk) <= 0:
        return first
    count = -(-rest // chunk)
    size = -(-rest // count)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x[:, chunk:], [(0, count * size - rest if axis == 1 else 0) for axis in range(x.ndim)])
        return x.reshape(len(x), count, size, *x.shape[2:]).swapaxes(0, 1)

    def join(head: jax.Array, later: jax.Array) -> jax.Array:
        return jnp.concatenate([head, later.swapaxes(0, 1).reshape(len(head), -1)[:, :rest]], axis=1)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def if_needed(inputs: tuple[jax.Array, ...]) -> Scores:
        zeros = jax.tree.map(lambda x: jnp.zeros((len(x), size), x.dtype), first)
        return jax.lax.cond(inputs[0] < needed, function, lambda *_: zeros, *inputs[1:])

    return jax.tree.map(join, first, jax.lax.map(if_needed, (chunk + size * jnp.arange(count), *map(split, arrays_BT))))


@everywhere
@functools.partial(jax.jit, static_argnums=(0, 3))
def score_buffers(
    policy: Policy, params: Params, buffers: Buffers, with_entropy: bool, teacher: Params | None = None
) -> Scores:
    """A pass without gradients."""
    with policy.model.precision():
        scores = read_buffers(policy, params, buffers, with_entropy, teacher)
    return jax.tree.map(policy.model.layout.constrain, scores)


def score(
    policy: Policy, packer: Packer, params: Params, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]
) -> list[np.ndarray]:
    """The log-prob of each token of each (prompt, response)."""
    starts = np.cumsum([0, *(len(response) for _, response in pairs)]).tolist()
    entries = [Entry(tuple(prompt), tuple(response), at) for (prompt, response), at in zip(pairs, starts, strict=False)]
    passes = [lay_out(loads) for loads in packer.pack([entry for entry in entries if entry.response])]
    results, table = [score_buffers(policy, params, buffers, False) for buffers in passes], np.zeros(starts[-1], "f4")
    for buffers, scores in zip(passes, results, strict=True):
        live = buffers.cells_BT != NO_CELL
        table[buffers.cells_BT[live]] = np.asarray(scores.log_probs)[live]
    return np.split(table, starts[1:])[:-1]
