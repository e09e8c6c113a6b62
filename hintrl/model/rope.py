"""Rotary position embeddings, with the scalings that stretch the slow frequencies over a longer context."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

Rotation = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: str = "default"  # or linear, llama3 or yarn (arXiv 2309.00071)
    factor: float = 1.0
    original_context: int = 0
    turns: tuple[float, float] = (
        0,
        0,
    )  # in that context: with fewer a frequency is stretched, and with more it is kept
    whole_ramp: bool = True  # YaRN rounds the ends of what lies between to whole dimensions
    amplitude: float = 1.0

    def frequencies(self, width: int) -> np.ndarray:
        base = self.theta ** -(np.arange(0, width, 2) / width)
        kept, (few, many) = np.zeros_like(base), self.turns
        if self.kind == "llama3":
            kept = np.clip((self.original_context * base / (2 * np.pi) - few) / (many - few), 0, 1)
        elif self.kind == "yarn":
            first, last = (
                width / 2 * math.log(self.original_context / (2 * np.pi * n), self.theta) for n in (many, few)
            )
            first, last = (math.floor(first), math.ceil(last)) if self.whole_ramp else (first, last)
            first, last = max(first, 0), min(last, width - 1)
            kept = 1 - np.clip((np.arange(len(base)) - first) / (last - first or 0.001), 0, 1)
        return (base * (kept + (1 - kept) / self.factor)).astype(np.float32)

    def rotation(self, width: int, positions_BT: jax.Array) -> Rotation:
        angles = positions_BT[:, :, None, None, None].astype(jnp.float32) * self.frequencies(width)
        return self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)


def rotate(x_BTKQH: jax.Array, by: Rotation) -> jax.Array:
    cos, sin = by
    first, second = jnp.split(x_BTKQH.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x_BTKQH.dtype)
