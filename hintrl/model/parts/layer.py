"""A layer: a mixer, by which tokens see each other, and then an MLP. Each reads the stream through a norm."""

from dataclasses import dataclass
from typing import Any

import jax

from hintrl.model.attention.views import Cache
from hintrl.model.parts.attention import Attention
from hintrl.model.parts.delta_net import DeltaNet
from hintrl.model.parts.mlp import Mlp
from hintrl.model.parts.norm import Norm
from hintrl.model.parts.weight import LayerWeights, Weight

Mixer = Attention | DeltaNet
Prepared = Any  # what a mixer's `prepare` gives, for that mixer to use


@dataclass(frozen=True)
class Layer:
    norm: Norm
    mixer: Mixer
    mlp: Mlp
    output_norms: bool = False  # on what the mixer and the MLP add to the stream

    def weights(self) -> dict[str, Weight]:
        weights = {
            "attention_norm": self.norm.weight,
            **self.mixer.weights(),
            "mlp_norm": self.norm.weight,
            **self.mlp.weights(),
        }
        if self.output_norms:
            weights["attention_out_norm"] = self.norm.weight
            weights["mlp_out_norm"] = self.norm.weight
        return weights

    def __call__(
        self, weights: LayerWeights, x_BTD: jax.Array, prepared: Prepared, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        """The stream after this layer, and the mixer's cache."""
        with jax.named_scope("mixer"):
            normed_BTD = self.norm(weights["attention_norm"], x_BTD)
            mixed_BTD, cache = self.mixer(weights, normed_BTD, prepared, cache)
            if self.output_norms:
                mixed_BTD = self.norm(weights["attention_out_norm"], mixed_BTD)
            x_BTD += mixed_BTD

        with jax.named_scope("mlp"):
            normed_BTD = self.norm(weights["mlp_norm"], x_BTD)
            added_BTD = self.mlp(weights, normed_BTD)
            if self.output_norms:
                added_BTD = self.norm(weights["mlp_out_norm"], added_BTD)
            x_BTD += added_BTD
        return x_BTD, cache
