"""The gated MLP (arXiv 2002.05202)."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from hintrl.model import fusion
from hintrl.model.parts.weight import LayerWeights, Weight


@dataclass(frozen=True)
class Mlp:
    width: int
    hidden_width: int
    gelu: bool = False  # in place of SiLU

    def weights(self) -> dict[str, Weight]:
        return {
            "gate_up": Weight((2, self.hidden_width, self.width), (None, "mlp", "embed"), inputs=1),
            "down": Weight((self.width, self.hidden_width), ("embed", "mlp"), inputs=1),
        }

    def __call__(self, weights: LayerWeights, x_BTD: jax.Array) -> jax.Array:
        activation = jax.nn.gelu if self.gelu else jax.nn.silu

        @functools.partial(jax.checkpoint, prevent_cse=False)  # so that none of its float32 steps is kept
        def gated(both_BT2F: jax.Array) -> jax.Array:
            gate_BTF, up_BTF = (x[:, :, 0].astype(jnp.float32) for x in fusion.split(both_BT2F, (1,), 2))
            return (activation(gate_BTF) * up_BTF).astype(x_BTD.dtype)

        return weights.times("down", gated(weights.times("gate_up", x_BTD)))
