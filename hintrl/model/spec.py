"""Which parts a model has, and the arrays that follow from them."""

import math
from dataclasses import dataclass

from hintrl.model.attention.interface import Heads
from hintrl.model.parts.layer import Layer
from hintrl.model.parts.norm import Norm
from hintrl.model.parts.weight import Params as Params
from hintrl.model.parts.weight import Weight as Weight

STACKED = "layer_"  # starts the name of an array that holds one weight of every layer, such as `layer_qkv`


def name_in_layer(stacked_name: str, number: int) -> str:
    """What one layer's share of a stacked array is called, such as `layer_3_qkv`."""
    return stacked_name.replace(STACKED, f"{STACKED}{number}_", 1)


def is_in_layer(name: str) -> bool:
    return name.removeprefix(STACKED)[0].isdigit()


def stacked(weight: Weight, depth: int) -> Weight:
    return Weight((depth, *weight.shape), (None, *weight.axes), weight.inputs)


def unstacked(weight: Weight) -> Weight:
    return Weight(weight.shape[1:], weight.axes[1:], weight.inputs)


@dataclass(frozen=True)
class ModelSpec:
    vocab: int
    width: int
    context: int
    layers: tuple[Layer, ...]  # all have the same weights, and may differ in their window and their RoPE
    final_norm: Norm
    tied_head: bool
    embed_scale: float = 1.0

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def heads(self) -> Heads:
        return self.layers[0].mixer.heads

    @property
    def windows(self) -> tuple[int, ...]:
        """Those that its layers have. 0 is none."""
        return tuple(sorted({layer.mixer.window for layer in self.layers}))

    @property
    def period(self) -> int:
        """After how many layers their pattern repeats."""
        return next(n for n in range(1, self.depth + 1) if self.layers[n:] == self.layers[:-n])

    @property
    def weight_count(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights().values())

    @property
    def weights_per_token(self) -> int:
        """Those that a token is multiplied by. The embedding is only looked up."""
        return self.weight_count - (0 if self.tied_head else self.vocab * self.width)

    def weights(self) -> dict[str, Weight]:
        """Every array of the params, as they are trained and stored."""
        embedding = Weight((self.vocab, self.width), ("vocab", "embed"))
        weights = {"embed": embedding}
        for name, weight in self.layers[0].weights().items():
            weights[STACKED + name] = stacked(weight, self.depth)
        weights["final_norm"] = self.final_norm.weight
        if not self.tied_head:
            weights["head"] = embedding
        return weights

    def matrices(self) -> dict[str, Weight]:
        """The layers' matrices."""
        return {name: weight for name, weight in self.weights().items() if weight.inputs}
