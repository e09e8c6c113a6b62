"""Log-probs of the responses in packed buffers. Their logits exist a chunk at a time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.learning.packing import NO_CELL, Buffers, Entry, Packer, lay_out
from hintrl.model.decoder import Decoder
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.rl.terms import Scores


@dataclass(frozen=True)
class Policy:
    """The distribution that is trained: the model at the sampling temperature."""

    model: Decoder
    temperature: float
    logit_chunk: int


def read_buffers(policy: Policy, params: Params, buffers: Buffers, with_entropy: bool) -> Scores:
    """Scores [B, T] of the buffers' targets. The entropy is 0 unless it is asked for."""
    model, apply = policy.model, functools.partial(policy.model.apply, {"params": params})
    buffers = jax.tree.map(lambda x: model.layout.constrain(jnp.asarray(x), "batch"), buffers)
    hidden_BTD = apply(buffers.tokens_BT, buffers.positions_BT, buffers.spans, method="read_packed")
    # With a copy for each shard, the head is gathered once and its gradient summed once, and not for each chunk.
    head_VD = apply(method="head")
    head_BVD = model.layout.constrain(jnp.broadcast_to(head_VD, (len(hidden_BTD), *head_VD.shape)), "batch", "vocab")

    def score_chunk(hidden_BCD: jax.Array, targets_BC: jax.Array) -> Scores:
        logits_BCV = jax.vmap(model.logits)(head_BVD, hidden_BCD) / policy.temperature
        normaliser_BC = jax.nn.logsumexp(logits_BCV, axis=-1)
        # A masked sum, unlike a gather, stays local when the vocabulary is sharded.
        picked_BC = jnp.where(jnp.arange(logits_BCV.shape[-1]) == targets_BC[..., None], logits_BCV, 0).sum(-1)
        if not with_entropy:
            return Scores(picked_BC - normaliser_BC, jnp.zeros_like(picked_BC))
        log_probs_BCV = logits_BCV - normaliser_BC[..., None]
        return Scores(picked_BC - normaliser_BC, -(jnp.exp(log_probs_BCV) * log_probs_BCV).sum(-1))

    responses = (buffers.cells_BT != NO_CELL).sum(-1).max()
    return in_chunks(score_chunk, policy.logit_chunk, responses, hidden_BTD, buffers.targets_BT)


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
def score_buffers(policy: Policy, params: Params, buffers: Buffers, with_entropy: bool) -> Scores:
    """A pass without gradients."""
    return jax.tree.map(policy.model.layout.constrain, read_buffers(policy, params, buffers, with_entropy))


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
