"""AdamW on float32 master weights. An update whose gradient is not finite changes nothing."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from hintrl.model.decoder import Decoder, Params, param_shardings


@dataclass(frozen=True)
class AdamSettings:
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_grad_norm: float


class TrainState(NamedTuple):
    params: Params
    adam: optax.ScaleByAdamState


def learning_rate_at(step: int, total_steps: int, peak: float, warmup_fraction: float) -> float:
    """Rises in a line to `peak` over the warm-up, then stays. Steps count from 1."""
    return peak * min(1.0, step / max(round(warmup_fraction * total_steps), 1))


def state_shardings(model: Decoder) -> TrainState:
    params = param_shardings(model.spec, model.layout)
    return TrainState(params, optax.ScaleByAdamState(model.layout.sharding(), params, params))  # type: ignore[arg-type]


def abstract_state(model: Decoder) -> TrainState:
    """Shapes and shardings alone, to restore a checkpoint into."""
    shapes = jax.eval_shape(lambda: TrainState(zero_grads(model), optax.scale_by_adam().init(zero_grads(model))))
    return jax.tree.map(
        lambda x, at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at), shapes, state_shardings(model)
    )


def initial_state(model: Decoder, params: Params) -> TrainState:
    count = jax.device_put(jnp.zeros((), jnp.int32), model.layout.sharding())
    return TrainState(params, optax.ScaleByAdamState(count, zero_grads(model), zero_grads(model)))


@functools.partial(jax.jit, static_argnums=0)
def zero_grads(model: Decoder) -> Params:
    zeros = {name: jnp.zeros(weight.shape, jnp.float32) for name, weight in model.spec.weights().items()}
    return jax.lax.with_sharding_constraint(zeros, param_shardings(model.spec, model.layout))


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
    return jax.lax.with_sharding_constraint(state, state_shardings(model)), zero_grads(model), norm
