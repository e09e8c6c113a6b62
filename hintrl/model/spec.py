"""A model's sizes and features, and the arrays that follow from them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax

from hintrl.model.rope import Rope

# A layer's matrices, and how many of their last axes are inputs.
INPUT_AXES = {"qkv": 1, "out": 3, "gate_up": 1, "down": 1}
Params = dict[str, jax.Array]


class Weight(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]


@dataclass(frozen=True)
class ModelSpec:
    vocab: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    context: int
    norm_epsilon: float
    rope: Rope
    tied_head: bool
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool
    window: int  # how many tokens a windowed layer sees, the query's own included
    windowed_layers: tuple[int, ...]
    window_rope: Rope
    gelu: bool  # in place of SiLU
    output_norms: bool  # on what attention and the MLP add to the stream
    norm_offset: float  # is added to each norm's weights
    embed_scale: float
    query_scale: float  # beside the usual head_width ** -0.5

    @property
    def queries_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def weight_count(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights().values())

    @property
    def weights_per_token(self) -> int:
        """Those that a token is multiplied by. The embedding is only looked up."""
        return self.weight_count - (0 if self.tied_head else self.vocab * self.width)

    def weights(self) -> dict[str, Weight]:
        """Every array of the params. Those named `layer_*` are stacked, for `scan`. A matrix is [out, in].

        `layer_qkv` holds, for each key/value head, its queries, then its key, then its value.
        """
        L, D, F, V = self.layers, self.width, self.mlp_width, self.vocab
        K, Q, H = self.kv_heads, self.queries_per_kv, self.head_width
        table = {
            "embed": Weight((V, D), ("vocab", "embed")),
            "layer_attention_norm": Weight((L, D), ()),
            "layer_qkv": Weight((L, K, Q + 2, H, D), (None, "kv_heads", None, None, "embed")),
            "layer_out": Weight((L, D, K, Q, H), (None, "embed", "kv_heads")),
            "layer_mlp_norm": Weight((L, D), ()),
            "layer_gate_up": Weight((L, 2, F, D), (None, None, "mlp", "embed")),
            "layer_down": Weight((L, D, F), (None, "embed", "mlp")),
            "final_norm": Weight((D,), ()),
        }
        if self.qkv_bias:
            table["layer_qkv_bias"] = Weight((L, K, Q + 2, H), (None, "kv_heads"))
        if self.out_bias:
            table["layer_out_bias"] = Weight((L, D), ())
        if self.qk_norm:
            table["layer_q_norm"] = table["layer_k_norm"] = Weight((L, H), ())
        if self.output_norms:
            table["layer_attention_out_norm"] = table["layer_mlp_out_norm"] = Weight((L, D), ())
        if not self.tied_head:
            table["head"] = table["embed"]
        return table
