"""Rotary position embeddings, with Llama 3's scaling of the slow frequencies."""

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.model.spec import ModelSpec

Rotation = tuple[jax.Array, jax.Array]


def frequencies(spec: ModelSpec) -> np.ndarray:
    base = spec.rope_theta ** -(np.arange(0, spec.head_width, 2) / spec.head_width)
    if scaling := spec.rope_scaling:
        turns = scaling.original_max_position_embeddings * base / (2 * np.pi)
        kept = np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
        base = base * (kept + (1 - kept) / scaling.factor)
    return base.astype(np.float32)


def rotation(spec: ModelSpec, positions_BT: jax.Array) -> Rotation:
    angles = positions_BT[:, :, None, None, None].astype(jnp.float32) * frequencies(spec)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x_BTKQH: jax.Array, by: Rotation) -> jax.Array:
    cos, sin = by
    first, second = jnp.split(x_BTKQH.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x_BTKQH.dtype)
