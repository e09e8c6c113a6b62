"""Log-probs of the responses in packed buffers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.model.decoder import Routes
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.records import Passage
from hintrl.rl.terms import Scores
from hintrl.training.packing import NO_CELL, Buffers, Packer, lay_out, routes_in
from hintrl.training.policy import OutputHeads, Policy, Predictions, scores_of
from hintrl.training.rows import Scored


def read_buffers(
    policy: Policy,
    params: Params,
    buffers: Buffers,
    with_entropy: bool,
    guide_params: Params | None = None,
    gradients: Params | None = None,
) -> tuple[Scores, Routes]:
    """Scores [B, T] of the buffers' targets, and the routers' own choices.

    The entropy and the guide's scores are 0 unless they are asked for.
    In a backward pass, a stacked weight's gradient is added in place to its entry in `gradients`, if it has one.
    """
    buffers = jax.tree.map(lambda x: policy.model.layout.constrain(jnp.asarray(x), "batch"), buffers)
    own = policy.model.bind({"params": params, "gradients": gradients or {}})
    heads = OutputHeads(own.head(), None)
    hidden_BTD, live_BTR = own.read_packed(*buffers.inputs)
    predictions = Predictions(hidden_BTD, buffers.targets_BT, buffers.temperatures_BT, None)
    if policy.guide and guide_params and buffers.guide_inputs:
        guide = policy.guide.model.bind({"params": jax.lax.stop_gradient(guide_params)})
        heads = heads._replace(guide_VD=guide.head())
        predictions = predictions._replace(guide_hidden_BTD=guide.read_packed(*buffers.guide_inputs)[0])
    response_tokens = (buffers.cells_BT != NO_CELL).sum(-1).max()
    return scores_of(policy, with_entropy, heads, predictions, response_tokens), live_BTR


@everywhere
@functools.partial(jax.jit, static_argnums=(0, 3, 5))
def score_buffers(
    policy: Policy,
    params: Params,
    buffers: Buffers,
    with_entropy: bool,
    guide_params: Params | None,
    with_routes: bool,
) -> tuple[Scores, Routes]:
    """The scores of one pass, without gradients, and its routes if they are asked for."""
    with policy.model.precision():
        scores, live_BTR = read_buffers(policy, params, buffers, with_entropy, guide_params)
    return jax.tree.map(policy.model.layout.constrain, (scores, live_BTR if with_routes else None))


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
    return [scores for scores, _ in _passes_over(policy, packer, params, passages, with_entropy, guide_params, False)]


def score_rows(
    policy: Policy, packer: Packer, params: Params, with_routes: bool, passages: Sequence[Passage]
) -> list[Scored]:
    """The log-probs of each passage's response and, if they are asked for, the routes that gave them."""
    found = _passes_over(policy, packer, params, passages, False, None, with_routes)
    return [Scored(np.asarray(scores.log_probs), routes) for scores, routes in found]


def _passes_over(
    policy: Policy,
    packer: Packer,
    params: Params,
    passages: Sequence[Passage],
    with_entropy: bool,
    guide_params: Params | None,
    with_routes: bool,
) -> list[tuple[Scores, np.ndarray | None]]:
    placed = []
    cells = 0
    for passage in passages:
        placed.append(passage._replace(prompt=tuple(passage.prompt), cell=cells))
        cells += len(passage.response)

    # Each pass is dispatched before the next is laid out, and none is read until all are under way.
    dispatched = []
    for bins in packer.pack([passage for passage in placed if len(passage.response)]):
        buffers = lay_out(bins)
        results = score_buffers(policy, params, buffers, with_entropy, guide_params, with_routes)
        dispatched.append((bins, buffers.cells_BT, *results))

    table = jax.tree.map(np.copy, policy.blank_scores(np.zeros(cells, np.float32)))
    routes = {}  # by each passage's first cell
    for bins, cells_BT, scores, routes_BTR in dispatched:
        is_response_BT = cells_BT != NO_CELL
        for column, new_BT in zip(jax.tree.leaves(table), jax.tree.leaves(scores), strict=True):
            column[cells_BT[is_response_BT]] = np.asarray(new_BT)[is_response_BT]
        if with_routes:
            routes.update({passage.cell: own for passage, own in routes_in(bins, np.asarray(routes_BTR))})
    return [(table.at(slice(x.cell, x.cell + len(x.response))), routes.get(x.cell)) for x in placed]
