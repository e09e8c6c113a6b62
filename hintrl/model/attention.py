"""Plain causal attention over whole sequences. `packed` and `paged` are the fast forms, and are tested against it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model.blocks import MASKED


class KeysValues(NamedTuple):
    """Each is [B, K, U, H]."""

    keys: jax.Array
    values: jax.Array


def attend_causally(q_BTKQH: jax.Array, kv: KeysValues, mask_BT: jax.Array) -> jax.Array:
    visible_BTU = jnp.tri(q_BTKQH.shape[1], dtype=bool)[None] & mask_BT[:, None, :]
    scores = jnp.einsum("btkqh,bkuh->bktqu", q_BTKQH, kv.keys, preferred_element_type=jnp.float32)
    scores = jnp.where(visible_BTU[:, None, :, None, :], scores * q_BTKQH.shape[-1] ** -0.5, MASKED)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    out = jnp.einsum(
        "bktqu,bkuh->bktqh", weights.astype(kv.values.dtype), kv.values, preferred_element_type=jnp.float32
    )
    return (out / weights.sum(-1, keepdims=True)).swapaxes(1, 2)
