"""AdamW on float32 master weights. An update whose gradient is not finite changes nothing."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hintrl.model.decoder import Decoder, Params
from hintrl.parallel.hosts import everywhere


@dataclass(frozen=True)
class AdamSettings:
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_grad_norm: float


class TrainState(NamedTuple):
    params: Params  # those that are trained
    adam: optax.ScaleByAdamState


def learning_rate_at(step: int, total_steps: int, peak: float, warmup_fraction: float) -> float:
    """Rises in a line to `peak` over the warm-up, then stays. Steps count from 1."""
    return peak * min(1.0, step / max(round(warmup_fraction * total_steps), 1))


def state_shardings(model: Decoder) -> TrainState:
    params = model.shardings(model.trained_weights())
    return TrainState(params, optax.ScaleByAdamState(model.layout.sharding(), params, params))  # type: ignore[arg-type]


def abstract_state(model: Decoder) -> TrainState:
    """Shapes and shardings alone, to restore a checkpoint into."""
    params = {name: jax.ShapeDtypeStruct(w.shape, jnp.float32) for name, w in model.trained_weights().items()}
    shapes = TrainState(params, jax.eval_shape(optax.scale_by_adam().init, params))  # type: ignore[arg-type]
    return jax.tree.map(
        lambda x, at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at), shapes, state_shardings(model)
    )


@everywhere
def initial_state(model: Decoder, params: Params) -> TrainState:
    count = jax.device_put(np.zeros((), np.int32), model.layout.sharding())
    return TrainState(params, optax.ScaleByAdamState(count, zero_grads(model), zero_grads(model)))


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def initial_adapters(model: Decoder, seed: int) -> Params:
    assert model.lora
    return jax.lax.with_sharding_constraint(model.lora.initial(model.spec, seed), model.layout.sharding())


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def zero_grads(model: Decoder) -> Params:
    zeros = {name: jnp.zeros(weight.shape, jnp.float32) for name, weight in model.trained_weights().items()}
    return jax.lax.with_sharding_constraint(zeros, model.shardings(zeros))


@everywhere
@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def apply_grads(
    model: Decoder, settings: AdamSettings, state: TrainState, grads: Params, learning_rate: float
) -> tuple[TrainState, Params, jax.Array]:
    """The new state, the gradient buffer zeroed for its next use, and the gradient's norm before clipping."""
    norm = optax.tree.norm(grads)
    if settings.max_grad_norm:
        grads, _ = optax.clip_by_global_norm(settings.max_grad_norm).update(grads, optax.EmptyState())
    directions, adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon).update(grads, state.adam)
    params = jax.tree.map(lambda w, d: w - learning_rate * (d + settings.weight_decay * w), state.params, directions)
    state = optax.tree.where(jnp.isfinite(norm), TrainState(params, adam), state)
    return (
        jax.lax.with_sharding_constraint(state, state_shardings(model)),
        zero_grads(model),
        model.layout.constrain(norm),
    )
