"""Log-probs of the responses in packed buffers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.records import Passage
from hintrl.rl.terms import Scores
from hintrl.training.packing import NO_CELL, Buffers, Packer, lay_out
from hintrl.training.policy import OutputHeads, Policy, Predictions, scores_of


def read_buffers(
    policy: Policy,
    params: Params,
    buffers: Buffers,
    with_entropy: bool,
    guide_params: Params | None = None,
    gradients: Params | None = None,
) -> Scores:
    """Scores [B, T] of the buffers' targets. The entropy and the guide's are 0 unless they are asked for.

    In a backward pass, a stacked weight's gradient is added in place to its entry in `gradients`, if it has one.
    """
    buffers = jax.tree.map(lambda x: policy.model.layout.constrain(jnp.asarray(x), "batch"), buffers)
    own = policy.model.bind({"params": params, "gradients": gradients or {}})
    heads = OutputHeads(own.head(), None)
    predictions = Predictions(own.read_packed(*buffers.inputs), buffers.targets_BT, buffers.temperatures_BT, None)
    if policy.guide and guide_params and buffers.guide_inputs:
        guide = policy.guide.model.bind({"params": jax.lax.stop_gradient(guide_params)})
        heads = heads._replace(guide_VD=guide.head())
        predictions = predictions._replace(guide_hidden_BTD=guide.read_packed(*buffers.guide_inputs))
    response_tokens = (buffers.cells_BT != NO_CELL).sum(-1).max()
    return scores_of(policy, with_entropy, heads, predictions, response_tokens)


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
