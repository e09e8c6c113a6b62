"""The gated MLP (arXiv 2002.05202)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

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
        gate_BTF, up_BTF = jnp.unstack(weights.times("gate_up", x_BTD), axis=2)
        return weights.times("down", activation(gate_BTF) * up_BTF)
