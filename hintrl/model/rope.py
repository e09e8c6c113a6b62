"""Rotary position embeddings, with the scalings that stretch the slow frequencies over a longer context."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.model.fusion import computed_once


class Rotation(NamedTuple):
    """RoPE's cosines and sines. Each is [B, T, 1, 1, half the dimensions that are turned]."""

    cos: jax.Array
    sin: jax.Array


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: str = "default"  # or linear, llama3 or yarn (arXiv 2309.00071)
    factor: float = 1.0
    original_context: int = 0
    few_turns: float = 0  # a frequency that makes fewer in that context is stretched by the factor
    many_turns: float = 0  # and one that makes more is kept
    whole_ramp: bool = True  # YaRN rounds the ends of what lies between to whole dimensions
    amplitude: float = 1.0
    share: float = 1.0  # of a head's dimensions that are turned. They are its first

    def frequencies(self, width: int) -> np.ndarray:
        base = self.theta ** -(np.arange(0, width, 2) / width)
        kept = np.zeros_like(base)
        if self.kind == "llama3":
            turns = self.original_context * base / (2 * np.pi)
            kept = np.clip((turns - self.few_turns) / (self.many_turns - self.few_turns), 0, 1)
        elif self.kind == "yarn":
            kept = 1 - self._yarn_ramp(width)
        return (base * (kept + (1 - kept) / self.factor)).astype(np.float32)

    def rotation(self, width: int, positions_BT: jax.Array) -> Rotation:
        def of_angles(angles: jax.Array) -> Rotation:
            return Rotation(self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles))

        frequencies = self.frequencies(int(width * self.share))
        angles = positions_BT[:, :, None, None, None].astype(jnp.float32) * frequencies
        return computed_once(of_angles, angles)

    def _yarn_ramp(self, width: int) -> np.ndarray:
        """How far YaRN stretches each frequency, from 0 to 1."""

        def dimension_with(turns: float) -> float:
            return width / 2 * math.log(self.original_context / (2 * np.pi * turns), self.theta)

        first = dimension_with(self.many_turns)
        last = dimension_with(self.few_turns)
        if self.whole_ramp:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, width - 1)
        return np.clip((np.arange(width // 2) - first) / (last - first or 0.001), 0, 1)


def rotate(x_BTKQH: jax.Array, by: Rotation) -> jax.Array:
    """Turns each dimension of the first half with its like in the second. Any beyond those stay as they are."""
    half = by.cos.shape[-1]
    first, second, rest = jnp.split(x_BTKQH.astype(jnp.float32), [half, 2 * half], axis=-1)
    turned = [first * by.cos - second * by.sin, second * by.cos + first * by.sin, rest]
    return jnp.concatenate(turned, axis=-1).astype(x_BTKQH.dtype)
