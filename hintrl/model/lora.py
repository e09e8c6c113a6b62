"""LoRA (Hu et al., arXiv 2106.09685): each layer's matrices are frozen, and gain a trained product B A."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from hintrl.keys import LoraSettings
from hintrl.model.parts.weight import EXPERT
from hintrl.model.spec import ModelSpec, Params, Weight, stacked, unstacked


@dataclass(frozen=True)
class Lora(LoraSettings):
    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def weights(self, spec: ModelSpec) -> dict[str, Weight]:
        """The A and the B of each matrix. Every device has them whole, except the experts', which are many."""
        weights = {}
        for name, matrix in spec.adapted().items():
            a, b = self._of_experts(unstacked(matrix)) if matrix.is_by_expert else self._of_matrix(unstacked(matrix))
            weights[f"{name}_lora_a"] = stacked(a, matrix.layers)
            weights[f"{name}_lora_b"] = stacked(b, matrix.layers)
        return weights

    def _of_matrix(self, matrix: Weight) -> tuple[Weight, Weight]:
        outputs = matrix.shape[: -matrix.inputs]
        inputs = matrix.shape[-matrix.inputs :]
        return Weight((self.rank, *inputs), inputs=matrix.inputs), Weight((*outputs, self.rank), inputs=1, fill=0)

    def _of_experts(self, matrices: Weight) -> tuple[Weight, Weight]:
        """They are sharded as the matrices are, with their long side for `embed`."""
        experts, outputs, inputs = matrices.shape
        a = Weight((experts, self.rank, inputs), (EXPERT, None, "embed"), inputs=1)
        return a, Weight((experts, outputs, self.rank), (EXPERT, "embed", None), inputs=1, fill=0)

    def initial(self, spec: ModelSpec, seed: int) -> Params:
        """Random As, and Bs of 0, so that the model starts as it was."""
        weights = self.weights(spec)
        keys = jax.random.split(jax.random.key(seed), len(spec.adapted()))
        adapters = {}
        for name, key in zip(spec.adapted(), keys, strict=True):
            shape = weights[f"{name}_lora_a"].shape
            fan_in = math.prod(shape[-weights[f"{name}_lora_a"].inputs :])
            adapters[f"{name}_lora_a"] = jax.random.normal(key, shape) / math.sqrt(fan_in)
            adapters[f"{name}_lora_b"] = jnp.zeros(weights[f"{name}_lora_b"].shape)
        return adapters


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def merged(lora: Lora, dtype: str, is_by_expert: bool, weight: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """W + scale B A, summed in float32."""
    multiply = functools.partial(jnp.tensordot, axes=1, precision="highest")

    def in_layer(arrays: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        weight, a, b = arrays
        return (weight + lora.scale * (jax.vmap(multiply) if is_by_expert else multiply)(b, a)).astype(dtype)

    return jax.lax.map(in_layer, (weight, a, b))  # the product of all layers' experts would not fit
