"""RMS normalisation (arXiv 1910.07467)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from hintrl.model.parts.weight import Weight


@dataclass(frozen=True)
class Norm:
    width: int
    epsilon: float
    offset: float = 0.0  # is added to the weights

    @property
    def weight(self) -> Weight:
        return Weight((self.width,), fill=1 - self.offset)

    def __call__(self, scale: jax.Array, x: jax.Array) -> jax.Array:
        """`x` over the root mean square of its last axis, times `scale`."""
        wide = x.astype(jnp.float32)
        mean_square = jnp.mean(wide * wide, axis=-1, keepdims=True)
        normed = wide * jax.lax.rsqrt(mean_square + self.epsilon)
        if self.offset:  # in bfloat16, adding it would round the weight away
            return (normed * (self.offset + scale.astype(jnp.float32))).astype(x.dtype)
        return normed.astype(x.dtype) * scale
