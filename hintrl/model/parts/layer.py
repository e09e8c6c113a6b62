"""A layer: a mixer, by which tokens see each other, and then an MLP. Each has a norm before it, after it, or both."""

from dataclasses import dataclass
from typing import Any

import jax

from hintrl.model.attention.views import Cache
from hintrl.model.parts.attention import Attention
from hintrl.model.parts.delta_net import DeltaNet
from hintrl.model.parts.experts import Experts
from hintrl.model.parts.mlp import Mlp
from hintrl.model.parts.norm import Norm
from hintrl.model.parts.weight import LayerWeights, Weight
from hintrl.model.routes import Routing

Mixer = Attention | DeltaNet
Prepared = Any  # what a mixer's `prepare` gives, for that mixer to use


@dataclass(frozen=True)
class Layer:
    norm: Norm
    mixer: Mixer
    mlp: Mlp | Experts
    input_norms: bool = True  # on what the mixer and the MLP read
    output_norms: bool = False  # on what the mixer and the MLP add to the stream

    def weights(self) -> dict[str, Weight]:
        weights = {
            "attention_norm": self.norm.weight,
            **self.mixer.weights(),
            "mlp_norm": self.norm.weight,
            **self.mlp.weights(),
        }
        if not self.input_norms:
            del weights["attention_norm"], weights["mlp_norm"]
        if self.output_norms:
            weights["attention_out_norm"] = self.norm.weight
            weights["mlp_out_norm"] = self.norm.weight
        return weights

    def __call__(
        self, weights: LayerWeights, x_BTD: jax.Array, prepared: Prepared, cache: Cache, routing: Routing | None
    ) -> tuple[jax.Array, Cache, jax.Array | None]:
        """The stream after this layer, the mixer's cache, and the router's own choices if it has one."""
        with jax.named_scope("mixer"):
            normed_BTD = self.norm(weights["attention_norm"], x_BTD) if self.input_norms else x_BTD
            mixed_BTD, cache = self.mixer(weights, normed_BTD, prepared, cache)
            if self.output_norms:
                mixed_BTD = self.norm(weights["attention_out_norm"], mixed_BTD)
            x_BTD += mixed_BTD

        with jax.named_scope("mlp"):
            normed_BTD = self.norm(weights["mlp_norm"], x_BTD) if self.input_norms else x_BTD
            live_BTK = None
            if isinstance(self.mlp, Experts):
                assert routing
                added_BTD, live_BTK = self.mlp(weights, normed_BTD, routing)
            else:
                added_BTD = self.mlp(weights, normed_BTD)
            if self.output_norms:
                added_BTD = self.norm(weights["mlp_out_norm"], added_BTD)
            x_BTD += added_BTD
        return x_BTD, cache, live_BTK
