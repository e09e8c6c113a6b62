"""LoRA (Hu et al., arXiv 2106.09685): each layer's matrices are frozen, and gain a trained product B A."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from hintrl.model.spec import INPUT_AXES, ModelSpec, Params, Weight


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def weights(self, spec: ModelSpec) -> dict[str, Weight]:
        """Adapters are small, so every device has them whole."""
        table = {}
        for name, inputs in INPUT_AXES.items():
            layers, *shape = spec.weights()[f"layer_{name}"].shape
            table[f"layer_{name}_lora_a"] = Weight((layers, self.rank, *shape[-inputs:]), ())
            table[f"layer_{name}_lora_b"] = Weight((layers, *shape[:-inputs], self.rank), ())
        return table

    def initial(self, spec: ModelSpec, seed: int) -> Params:
        """B is 0, so the model starts as it was."""
        keys = iter(jax.random.split(jax.random.key(seed), len(INPUT_AXES)))
        return {
            name: jax.random.normal(next(keys), shape) / math.sqrt(math.prod(shape[2:]))
            if name.endswith("_a")
            else jnp.zeros(shape)
            for name, (shape, _) in self.weights(spec).items()
        }


@functools.partial(jax.jit, static_argnums=(0, 1))
def merged(lora: Lora, dtype: str, weight: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """W + scale B A, summed in float32."""
    product = jax.vmap(functools.partial(jnp.tensordot, axes=1, precision="highest"))(b, a)
    return (weight + lora.scale * product).astype(dtype)
