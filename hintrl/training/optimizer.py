"""Any optax optimiser, on float32 master weights. An update whose gradient is not finite changes nothing."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from hintrl.errors import HintRLError
from hintrl.keys import OptimSettings
from hintrl.model.decoder import Decoder
from hintrl.model.spec import STACKED, Params, Weight, name_in_layer, unstacked
from hintrl.parallel.hosts import everywhere
from hintrl.support.plugins import users_code

# The share of the fall that is still to come, by the share of the decay's steps that have passed.
DECAYS: dict[str, Callable[[float], float]] = {
    "none": lambda passed: 1.0,
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
}


def learning_rate_at(optim: OptimSettings, step: int, total_steps: int) -> float:
    """The rate of a step, counted from 1. The decay would end one step after the last, so that every step learns."""
    peak_step = max(round(optim.warmup_fraction * total_steps), 1)
    if step <= peak_step:
        return optim.learning_rate * (step / peak_step)
    left = DECAYS[optim.decay]((step - peak_step) / (total_steps + 1 - peak_step))
    return optim.learning_rate * (left + (1 - left) * optim.final_fraction)


@dataclass(frozen=True)
class Optimizer:
    """AdamW or a user's optimiser, with gradient clipping. The fields are the keys of the config's `optim` section.

    The model stacks its layers and keeps heads as axes, which would mislead an optimiser that works on matrices, as
    Muon and Adafactor do. So a user's `function` sees each layer's weights apart, as [out, in] or as a vector.
    """

    model: Decoder
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_grad_norm: float
    function: Callable[[jax.Array], optax.GradientTransformation] | None = None

    def step(self, params: Params, state: Any, grads: Params, learning_rate: Any) -> tuple[Params, Any, jax.Array]:
        """New params, the new state, and the gradient's norm before clipping."""
        norm = optax.tree.norm(grads)
        if self.max_grad_norm:
            # optax's clipping divides, and XLA then writes a second copy of the gradient.
            grads = optax.tree.scale(self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm), grads)
        changes, new_state = self._transformation(learning_rate).update(self._view(grads), state, self._view(params))
        new_params = optax.apply_updates(params, self._stacked(changes))
        params = optax.tree.where(jnp.isfinite(norm), new_params, params)
        state = optax.tree.where(jnp.isfinite(norm), new_state, state)
        params = jax.lax.with_sharding_constraint(params, self.model.shardings(params))
        return params, self._constrain(state), self.model.layout.constrain(norm)

    def abstract_params(self) -> dict[str, Any]:
        """Shapes and shardings alone, to restore a checkpoint into."""
        return {name: self._abstract(weight, jnp.float32) for name, weight in self.model.trained_weights().items()}

    def abstract_state(self) -> Any:
        """The state's shapes and shardings. What has the name and the shape of a weight is sharded like it."""
        weights = self._viewed_weights()

        def placed(path: tuple[Any, ...], leaf: Any) -> Any:
            for key in path:
                weight = weights.get(getattr(key, "key", ""))
                if weight and weight.shape == leaf.shape:
                    return self._abstract(weight, leaf.dtype)
            return self._abstract(Weight(leaf.shape), leaf.dtype)

        return jax.tree.map_with_path(placed, jax.eval_shape(self._init, self.abstract_params()))

    def _init(self, params: Params) -> Any:
        return self._transformation(jnp.zeros(())).init(self._view(params))

    def _constrain(self, state: Any) -> Any:
        def like(x: jax.Array, wanted: Any) -> jax.Array:
            return jax.lax.with_sharding_constraint(jnp.asarray(x, wanted.dtype), wanted.sharding)

        return jax.tree.map(like, state, self.abstract_state())

    def _abstract(self, weight: Weight, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(weight.shape, dtype, sharding=self.model.layout.sharding(weight.axes, weight.shape))

    def _transformation(self, learning_rate: Any) -> optax.GradientTransformation:
        if not self.function:
            return optax.adamw(learning_rate, self.beta1, self.beta2, self.epsilon, weight_decay=self.weight_decay)
        with users_code("optim.function"):
            made = self.function(learning_rate)
        if not isinstance(made, optax.GradientTransformation):
            raise HintRLError(f"optim.function must return an optax.GradientTransformation, not {type(made).__name__}.")
        return made

    def _unstacked(self) -> dict[str, Weight]:
        """One layer of each weight that the optimiser sees layer by layer."""
        weights = self.model.trained_weights() if self.function else {}
        return {name: _flattened(unstacked(weight)) for name, weight in weights.items() if name.startswith(STACKED)}

    def _layers_of(self, name: str) -> list[str]:
        return [name_in_layer(name, number) for number in self.model.weight(name).layers]

    def _viewed_weights(self) -> dict[str, Weight]:
        by_layer = {one: weight for name, weight in self._unstacked().items() for one in self._layers_of(name)}
        return {**self.model.trained_weights(), **by_layer}

    def _view(self, stacked: Params) -> Params:
        view = dict(stacked)
        for name, weight in self._unstacked().items():
            layers = jnp.unstack(view.pop(name).reshape(-1, *weight.shape))
            view.update(zip(self._layers_of(name), layers, strict=True))
        return view

    def _stacked(self, view: Any) -> Params:
        stacked = dict(view)
        weights = self.model.trained_weights()
        for name in self._unstacked():
            layers = [stacked.pop(one) for one in self._layers_of(name)]
            stacked[name] = jnp.stack(layers).reshape(weights[name].shape)
        return stacked


def _flattened(weight: Weight) -> Weight:
    """A matrix as [out, in], and any other weight as a vector. The experts' matrices stay [expert, out, in]."""
    if weight.is_by_expert:
        return Weight(weight.shape, weight.axes)
    outputs = len(weight.shape) - weight.inputs
    sides = [slice(outputs), slice(outputs, None)] if weight.inputs else [slice(None)]
    shape = tuple(math.prod(weight.shape[side]) for side in sides)
    axes = tuple(next(filter(None, weight.axes[side]), None) for side in sides)
    return Weight(shape, axes)


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def initial_state(optimizer: Optimizer, params: Params) -> Any:
    return optimizer._constrain(optimizer._init(params))


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def initial_adapters(model: Decoder, seed: int) -> Params:
    assert model.lora
    adapters = model.lora.initial(model.spec, seed)
    return jax.lax.with_sharding_constraint(adapters, model.shardings(adapters))
