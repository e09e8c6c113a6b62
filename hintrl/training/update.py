"""The update: a pure function from a state and a batch to the next state."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from hintrl.model.decoder import Routes
from hintrl.model.routes import RouteCounts
from hintrl.model.spec import STACKED, Params
from hintrl.parallel.hosts import command, everywhere
from hintrl.rl.objective import group_loss
from hintrl.rl.terms import Scores, Terms
from hintrl.support.tally import Mean
from hintrl.training.guide import follow
from hintrl.training.optimizer import Optimizer
from hintrl.training.packing import NO_CELL, Buffers
from hintrl.training.scoring import read_buffers, score_buffers
from hintrl.training.state import Rule, TrainState


class Batch(NamedTuple):
    groups: Terms
    passes: tuple[Buffers, ...]
    previews: tuple[Buffers, ...]  # rows of later passes that the loss of an earlier one depends on
    learning_rate: Any
    guide_rate: float = 0.0  # how far a moving guide then goes toward the new weights


@command
def update(state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Mean]]:
    """The state after one optimiser step, and metrics. The arrays of `state` are donated, so do not use it again."""
    state, metrics, _ = update_and_scores(state, batch)
    return state, metrics


@everywhere
def update_and_scores(state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Mean], Scores]:
    """What `update` gives, and the scores [P, G, T] of the batch's tokens from before the optimiser's step.

    The model runs on packed buffers, and the loss on whole groups. A table of every token's score lies between.
    Each pass fills in its own tokens and takes the whole batch's loss, with gradients through those tokens alone.
    By the chain rule their sum is the loss's gradient, however a group is spread over the passes.
    """
    rule = state.rule
    model = rule.policy.model
    weights = state.weights
    guide = rule.policy.guide
    guide_params = guide.weights(weights, state.initial, state.guide) if guide else None
    groups = jax.tree.map(model.layout.replicate, batch.groups)

    grads, table = _start(rule, groups.old_log_probs_GT)
    for buffers in batch.previews:
        scores, _ = score_buffers(rule.policy, weights, buffers, rule.loss.needs_entropy, guide_params, False)
        table = _preview(rule, table, buffers.cells_BT, scores)
    routed = None
    for buffers in batch.passes:
        grads, table, counts = add_gradient(rule, weights, grads, table, groups, buffers, guide_params)
        routed = _sum_of(routed, counts) if routed else counts

    before = _middle_layer(state.params)
    params, optimizer_state, norm = apply_gradient(
        rule.optimizer, state.params, state.optimizer_state, grads, batch.learning_rate
    )
    state = replace(state, params=params, optimizer_state=optimizer_state)
    if batch.guide_rate:
        state = replace(state, guide=follow(model, state.guide, params, batch.guide_rate))
    change = _relative_change(rule, before, params)
    of_optimizer = {"optim/grad_norm": Mean(norm, 1), "optim/weight_change": Mean(change, 1)}
    of_routes = _measure_routes(rule, routed) if routed else {}
    return state, {**_measure(rule, table, groups), **of_optimizer, **of_routes}, table


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(2, 3))
def add_gradient(
    rule: Rule,
    weights: Params,
    grads: Params,
    table: Scores,
    groups: Terms,
    buffers: Buffers,
    guide_params: Params | None = None,
) -> tuple[Params, Scores, RouteCounts | None]:
    """Gradient accumulation: `grads` with one pass's share added, the table with its scores, and its routes' counts.

    The weights that `grads` lacks are frozen.
    """
    model = rule.policy.model

    def loss(trained: Params) -> tuple[jax.Array, tuple[Scores, Routes]]:
        params = {**weights, **trained}
        scores, live_BTR = read_buffers(
            rule.policy, params, buffers, rule.loss.needs_entropy, guide_params, gradients=grads
        )
        filled = _fill(rule, table, buffers.cells_BT, scores)
        return _batch_loss(rule, filled, groups)[0], (filled, live_BTR)

    with model.precision():
        new_grads, (table, live_BTR) = jax.grad(loss, has_aux=True)({name: weights[name] for name in grads})
    grads = {name: new if name.startswith(STACKED) else grads[name] + new for name, new in new_grads.items()}
    counts = None
    if shape := model.spec.route_shape:  # of responses alone, since packing decides how often a prompt is read
        counts = shape.counts(buffers.inputs.routing, live_BTR, buffers.cells_BT != NO_CELL)
        counts = jax.tree.map(model.layout.constrain, counts)
    return jax.lax.with_sharding_constraint(grads, model.shardings(grads)), table, counts


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def apply_gradient(
    optimizer: Optimizer, params: Params, state: Any, grads: Params, learning_rate: float
) -> tuple[Params, Any, jax.Array]:
    return optimizer.step(params, state, grads, learning_rate)


@jax.jit
def _middle_layer(params: Params) -> Params:
    """The middle layer's weights. Their change stands for that of all, since a copy of all would not fit."""
    return {name: stack[len(stack) // 2] for name, stack in params.items() if name.startswith(STACKED)}


@functools.partial(jax.jit, static_argnums=0)
def _relative_change(rule: Rule, before: Params, params: Params) -> jax.Array:
    change = jax.tree.map(jnp.subtract, _middle_layer(params), before)
    return rule.policy.model.layout.constrain(optax.tree.norm(change) / optax.tree.norm(before))


def _batch_loss(rule: Rule, table: Scores, groups: Terms) -> tuple[jax.Array, dict[str, Mean]]:
    by_group = jax.vmap(functools.partial(group_loss, rule.loss))(table, groups)
    return jax.tree.map(jnp.sum, by_group)


def _fill(rule: Rule, table: Scores, cells_BT: jax.Array, scores: Scores) -> Scores:
    """The table, with each score in its cell."""
    replicated = rule.policy.model.layout.constrain

    def fill(column_PGT: jax.Array, new_BT: jax.Array) -> jax.Array:
        flat = column_PGT.ravel().at[cells_BT].set(replicated(new_BT), mode="drop", unique_indices=True)
        return replicated(flat.reshape(column_PGT.shape))

    return jax.tree.map(fill, table, scores)


_preview = jax.jit(_fill, static_argnums=0, donate_argnums=1)


@functools.partial(jax.jit, static_argnums=0)
def _start(rule: Rule, old_log_probs_PGT: jax.Array) -> tuple[Params, Scores]:
    """A gradient of zeros, and a table in which a token's ratio is 1 until it is scored."""
    model = rule.policy.model
    zeros = {name: jnp.zeros(weight.shape) for name, weight in model.trained_weights().items()}
    table = rule.policy.blank_scores(jnp.zeros_like(old_log_probs_PGT))._replace(log_probs=old_log_probs_PGT + 0)
    grads = jax.lax.with_sharding_constraint(zeros, model.shardings(zeros))
    return grads, jax.tree.map(model.layout.constrain, table)


@functools.partial(jax.jit, static_argnums=0)
def _measure(rule: Rule, table: Scores, groups: Terms) -> dict[str, Mean]:
    loss, metrics = _batch_loss(rule, table, groups)
    metrics["loss"] = Mean(loss, jnp.ones(()))
    return jax.tree.map(rule.policy.model.layout.constrain, metrics)


_sum_of = jax.jit(optax.tree.add)


@functools.partial(jax.jit, static_argnums=0)
def _measure_routes(rule: Rule, counts: RouteCounts) -> dict[str, Mean]:
    load_LE = counts.load_LE
    one = jnp.ones(())
    metrics = {
        "experts/changed_routes": Mean(counts.changed, counts.replayed),
        "experts/peak_load": Mean((load_LE.max(-1) / load_LE.mean(-1)).mean(), one),
        "experts/idle_share": Mean((load_LE == 0).mean(), one),
    }
    return jax.tree.map(rule.policy.model.layout.constrain, metrics)
