"""A model's sizes, read from its Hugging Face `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from hintrl.errors import HintRLError

FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
# A layer's matrices, and how many of their last axes are inputs.
INPUT_AXES = {"qkv": 1, "out": 3, "gate_up": 1, "down": 1}
Params = dict[str, jax.Array]


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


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
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    tied_head: bool
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool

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
        if not self.tied_head:
            table["head"] = table["embed"]
        return table


def read_spec(config: Mapping[str, Any]) -> ModelSpec:
    """Refuses, by name, whatever the decoder would otherwise compute wrongly."""
    family = _supported_family(config)
    try:
        rope = _rope_parameters(config)
        heads = config["num_attention_heads"]
        bias = bool(config.get("attention_bias")) and family != "qwen2"
        return ModelSpec(
            vocab=config["vocab_size"],
            width=config["hidden_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_width=config.get("head_dim") or (128 if family == "qwen3" else config["hidden_size"] // heads),
            mlp_width=config["intermediate_size"],
            context=config["max_position_embeddings"],
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            rope_theta=float(rope.get("rope_theta") or config.get("rope_theta") or 10_000),
            rope_scaling=_rope_scaling(rope),
            tied_head=bool(config.get("tie_word_embeddings")),
            qkv_bias=bias or family == "qwen2",
            out_bias=bias,
            qk_norm=family == "qwen3",
        )
    except KeyError as error:
        raise HintRLError(f"The model's config.json lacks {error}.") from error


def with_overrides(config: Mapping[str, Any], context: int = 0, rope_theta: float = 0.0) -> dict[str, Any]:
    """The config with another context length or RoPE base. 0 keeps the model's own."""
    changed = dict(config)
    if context:
        changed["max_position_embeddings"] = context
    if rope_theta:
        changed["rope_theta"] = rope_theta
        for key in ("rope_parameters", "rope_scaling"):
            if changed.get(key):
                changed[key] = {**changed[key], "rope_theta": rope_theta}
    return changed


def for_transformers_4(config: Mapping[str, Any]) -> dict[str, Any]:
    """Version 4 does not read `rope_parameters`, and would take a base of 10,000. Version 5 reads either spelling."""
    rope = dict(_rope_parameters(config))
    theta, scaled = rope.pop("rope_theta", None), _rope_scaling(rope)
    older = {"rope_theta": theta or config.get("rope_theta") or 10_000.0, "rope_scaling": rope if scaled else None}
    return {**{key: value for key, value in config.items() if key != "rope_parameters"}, **older}


def _supported_family(config: Mapping[str, Any]) -> str:
    family = config.get("model_type", "")
    architectures = config.get("architectures") or [FAMILIES.get(family, family)]
    if FAMILIES.get(family) not in architectures:
        raise HintRLError(
            f"The architecture {', '.join(architectures)} (model_type {family!r}) is not supported. "
            f"hintrl runs {', '.join(FAMILIES.values())}."
        )
    for feature in ("mlp_bias", "use_sliding_window", "quantization_config"):
        if config.get(feature):
            raise HintRLError(f"The model's config.json sets {feature}, which is not supported.")
    if config.get("hidden_act", "silu") != "silu":
        raise HintRLError(f"The model's hidden_act is {config['hidden_act']!r}; only 'silu' is supported.")
    return family


def _rope_parameters(config: Mapping[str, Any]) -> Mapping[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        raise HintRLError("The model's config.json sets partial_rotary_factor, which is not supported.")
    return rope


def _rope_scaling(rope: Mapping[str, Any]) -> Llama3Scaling | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None
    if kind != "llama3":
        raise HintRLError(f"The RoPE type {kind!r} is not supported. hintrl has 'default' and 'llama3'.")
    return Llama3Scaling(
        rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"], rope["original_max_position_embeddings"]
    )
