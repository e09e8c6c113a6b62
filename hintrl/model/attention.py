"""Plain causal attention over whole sequences. `packed` and `paged` are the fast forms, and are tested against it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model.blocks import MASKED


class KeysValues(NamedTuple):
    """Each is [B, K, U, H]."""

    keys: jax.Array
    values: jax.Array


class Layer(NamedTuple):
    """Layers are scanned, so both are traced."""

    number: jax.Array
    windowed: jax.Array | None  # None in a model without windows

    def choose(self, if_windowed: Any, otherwise: Any) -> Any:
        if self.windowed is None:
            return otherwise
        return jax.tree.map(lambda a, b: jnp.where(self.windowed, a, b), if_windowed, otherwise)  # type: ignore[arg-type]


def attend_causally(q_BTKQH: jax.Array, kv: KeysValues, mask_BT: jax.Array, window: Any) -> jax.Array:
    behind_TU = jnp.arange(mask_BT.shape[1])[:, None] - jnp.arange(mask_BT.shape[1])
    visible_BTU = (behind_TU >= 0) & (behind_TU < window) & mask_BT[:, None, :]
    scores = jnp.einsum("btkqh,bkuh->bktqu", q_BTKQH, kv.keys, preferred_element_type=jnp.float32)
    scores = jnp.where(visible_BTU[:, None, :, None, :], scores * q_BTKQH.shape[-1] ** -0.5, MASKED)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    out = jnp.einsum(
        "bktqu,bkuh->bktqh", weights.astype(kv.values.dtype), kv.values, preferred_element_type=jnp.float32
    )
    return (out / weights.sum(-1, keepdims=True)).swapaxes(1, 2)
