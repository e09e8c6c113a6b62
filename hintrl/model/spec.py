"""Which parts a model has, and the arrays that follow from them."""

import functools
import math
from dataclasses import dataclass

from hintrl.model.attention.interface import Heads
from hintrl.model.parts.attention import Attention
from hintrl.model.parts.delta_net import DeltaNet
from hintrl.model.parts.experts import Experts
from hintrl.model.parts.layer import Layer
from hintrl.model.parts.norm import Norm
from hintrl.model.parts.weight import Params as Params
from hintrl.model.parts.weight import Weight as Weight
from hintrl.model.routes import RouteShape

STACKED = "layer_"  # starts the name of an array that holds one weight of every layer that has it, such as `layer_qkv`


def name_in_layer(stacked_name: str, number: int) -> str:
    """What one layer's share of a stacked array is called, such as `layer_3_qkv`."""
    return stacked_name.replace(STACKED, f"{STACKED}{number}_", 1)


def is_in_layer(name: str) -> bool:
    return name.removeprefix(STACKED)[0].isdigit()


def stacked(weight: Weight, layers: tuple[int, ...]) -> Weight:
    return weight._replace(shape=(len(layers), *weight.shape), axes=(None, *weight.axes), layers=layers)


def unstacked(weight: Weight) -> Weight:
    return Weight(weight.shape[1:], weight.axes[1:], weight.inputs)


@dataclass(frozen=True)
class ModelSpec:
    vocab: int
    width: int
    context: int
    layers: tuple[Layer, ...]  # weights of one name have one shape in all of them
    final_norm: Norm
    tied_head: bool
    embed_scale: float = 1.0

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def attentions(self) -> list[Attention]:
        """The mixers that keep a KV cache, one for each such layer."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def recurrences(self) -> list[DeltaNet]:
        """The mixers that keep a state."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNet)]

    @property
    def mixtures(self) -> dict[int, Experts]:
        """The MLPs that are mixtures of experts, by their layers' numbers. They are all alike."""
        return {number: layer.mlp for number, layer in enumerate(self.layers) if isinstance(layer.mlp, Experts)}

    @functools.cached_property
    def route_shape(self) -> RouteShape | None:
        """None for a dense model."""
        mixtures = list(self.mixtures.values())
        return RouteShape(len(mixtures), mixtures[0].chosen, mixtures[0].count) if mixtures else None

    @property
    def heads(self) -> Heads:
        """The heads of the attention layers."""
        return self.attentions[0].heads

    @property
    def windows(self) -> tuple[int, ...]:
        """The sliding windows that the layers have. 0 is none."""
        return tuple(sorted({mixer.window for mixer in self.attentions}))

    @property
    def period(self) -> int:
        """After how many layers their pattern repeats."""
        return next(n for n in range(1, self.depth + 1) if self.layers[n:] == self.layers[:-n])

    @property
    def weight_count(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights().values())

    @functools.cached_property
    def weights_per_token(self) -> int:
        """How many weights a token is multiplied by. The embedding is only looked up, and most experts are idle."""
        idle = sum(3 * x.width * x.hidden_width * (x.count - x.chosen) for x in self.mixtures.values())
        return self.weight_count - idle - (0 if self.tied_head else self.vocab * self.width)

    def forward_flops(self, tokens: int) -> int:
        """The FLOPs of a forward pass, by the usual count: 2 for each weight and token, without attention."""
        return 2 * self.weights_per_token * tokens

    def weights(self) -> dict[str, Weight]:
        """Every array of the params, as they are trained and stored."""
        embedding = Weight((self.vocab, self.width), ("vocab", "embed"))
        weights = {"embed": embedding, **self._stacks, "final_norm": self.final_norm.weight}
        if not self.tied_head:
            weights["head"] = embedding
        return weights

    def matrices(self) -> dict[str, Weight]:
        """The layers' matrices."""
        return {name: weight for name, weight in self.weights().items() if weight.inputs}

    def adapted(self) -> dict[str, Weight]:
        """The matrices that LoRA adapts, which are all but the routers'."""
        return {name: weight for name, weight in self.matrices().items() if weight.is_adapted}

    @functools.cached_property
    def _stacks(self) -> dict[str, Weight]:
        by_layer = [layer.weights() for layer in self.layers]
        described = {name: weight for weights in by_layer for name, weight in weights.items()}
        stacks = {}
        for name, weight in described.items():
            layers = tuple(number for number, weights in enumerate(by_layer) if name in weights)
            stacks[STACKED + name] = stacked(weight, layers)
        return stacks
