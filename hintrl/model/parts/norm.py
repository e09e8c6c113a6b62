"""RMS normalisation (arXiv 1910.07467)."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from hintrl.model.fusion import computed_once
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
        return _rms_norm(self, scale, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rms_norm(norm: Norm, scale: jax.Array, x: jax.Array) -> jax.Array:
    """The norm. It has a gradient of its own, since a CPU sums a fused product ten times as slowly as a stored one."""
    return _forward(norm, scale, x)[0]


def _forward(norm: Norm, scale: jax.Array, x: jax.Array) -> tuple[jax.Array, Any]:
    wide = x.astype(jnp.float32)
    factor = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + norm.epsilon)
    normed = wide * factor
    if norm.offset:  # in bfloat16, adding it would round the weight away
        return (normed * (norm.offset + scale.astype(jnp.float32))).astype(x.dtype), (scale, x, factor)
    return normed.astype(x.dtype) * scale, (scale, x, factor)


def _backward(norm: Norm, kept: Any, d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    scale, x, factor = kept
    normed = x * factor
    gain = norm.offset + scale.astype(jnp.float32)
    product = computed_once(jnp.multiply, d_y.astype(jnp.float32), normed)
    along_normed = computed_once(jnp.multiply, product, gain).mean(-1, keepdims=True)
    d_x = factor * (d_y * gain - along_normed * normed)
    return product.sum(range(x.ndim - 1)).astype(scale.dtype), d_x.astype(x.dtype)


_rms_norm.defvjp(_forward, _backward)
