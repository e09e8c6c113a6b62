"""LoRA (Hu et al., arXiv 2106.09685): each layer's matrices are frozen, and gain a trained product B A."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from hintrl.keys import LoraSettings
from hintrl.model.spec import ModelSpec, Params, Weight, stacked


@dataclass(frozen=True)
class Lora(LoraSettings):
    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def weights(self, spec: ModelSpec) -> dict[str, Weight]:
        """The A and the B of each matrix. They are small, so every device has them whole."""
        weights = {}
        for name, matrix in spec.matrices().items():
            outputs = matrix.shape[1 : -matrix.inputs]
            inputs = matrix.shape[-matrix.inputs :]
            weights[f"{name}_lora_a"] = stacked(Weight((self.rank, *inputs), inputs=matrix.inputs), matrix.layers)
            weights[f"{name}_lora_b"] = stacked(Weight((*outputs, self.rank), inputs=1, fill=0), matrix.layers)
        return weights

    def initial(self, spec: ModelSpec, seed: int) -> Params:
        """Random As, and Bs of 0, so that the model starts as it was."""
        weights = self.weights(spec)
        keys = jax.random.split(jax.random.key(seed), len(spec.matrices()))
        adapters = {}
        for name, key in zip(spec.matrices(), keys, strict=True):
            shape = weights[f"{name}_lora_a"].shape
            fan_in = math.prod(shape[2:])
            adapters[f"{name}_lora_a"] = jax.random.normal(key, shape) / math.sqrt(fan_in)
            adapters[f"{name}_lora_b"] = jnp.zeros(weights[f"{name}_lora_b"].shape)
        return adapters


@functools.partial(jax.jit, static_argnums=(0, 1))
def merged(lora: Lora, dtype: str, weight: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """W + scale B A, summed in float32."""
    product = jax.vmap(functools.partial(jnp.tensordot, axes=1, precision="highest"))(b, a)
    return (weight + lora.scale * product).astype(dtype)
