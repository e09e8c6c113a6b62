"""From a Hugging Face `config.json` to a spec. Whatever the decoder would compute wrongly is refused by name."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hintrl.errors import HintRLError
from hintrl.model.attention.interface import Heads
from hintrl.model.parts.attention import Attention
from hintrl.model.parts.layer import Layer
from hintrl.model.parts.mlp import Mlp
from hintrl.model.parts.norm import Norm
from hintrl.model.rope import Rope
from hintrl.model.spec import ModelSpec

Config = Mapping[str, Any]


class Family(NamedTuple):
    architecture: str
    describe: Callable[[Config], ModelSpec]
    activation_key: str = "hidden_act"
    activation: str = "silu"


# What transformers takes where a config is silent. Gemma's published ones leave much out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096},
    "qwen2": {"sliding_window": 4096, "max_window_layers": 28},
    "qwen3": {"sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
    "gemma3_text": {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "query_pre_attn_scalar": 256,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
}
UNSUPPORTED = (
    "mlp_bias",
    "quantization_config",
    "use_bidirectional_attention",
    "attn_logit_softcapping",
    "final_logit_softcapping",
)


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's config, with RoPE spelt as transformers 4 does."""
    if config.get("model_type") == "gemma3" and "text_config" in config:
        config = _without_images(config)
    older = {key: value for key, value in config.items() if key != "rope_parameters"}
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if "sliding_attention" in rope:
        local = rope["sliding_attention"]
        if _kind(local) != "default":
            raise HintRLError("The model's config.json scales RoPE in its sliding layers, which is not supported.")
        older["rope_local_base_freq"] = local.get("rope_theta", 1e4)
        rope = dict(rope.get("full_attention") or {})
    if rope.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        raise HintRLError("The model's config.json sets partial_rotary_factor, which is not supported.")
    theta = rope.pop("rope_theta", None)
    if theta:
        older["rope_theta"] = theta
    if config.get("model_type") == "gemma3_text":
        older = {**DEFAULTS["gemma3_text"], **older}
    return {**older, "rope_scaling": rope if _kind(rope) != "default" else None}


def _without_images(config: Mapping[str, Any]) -> dict[str, Any]:
    shared = {key: config[key] for key in ("eos_token_id", "quantization_config") if key in config}
    return {**config["text_config"], **shared, "model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}


def with_overrides(
    config: Mapping[str, Any], context: int = 0, rope_theta: float = 0, rope_scaling: str = ""
) -> dict[str, Any]:
    """The config with another context, RoPE base or scaling (as JSON). 0 or empty keeps the model's own."""
    given = {
        "max_position_embeddings": context,
        "rope_theta": rope_theta,
        "rope_scaling": json.loads(rope_scaling or "{}"),
    }
    return {**text_config(config), **{key: value for key, value in given.items() if value}}


def for_export(config: Mapping[str, Any]) -> dict[str, Any]:
    """With RoPE in both spellings. transformers 4 would not read version 5's, and take a base of 10,000."""
    scaling = config["rope_scaling"] or {}
    rope = {**scaling, "rope_type": _kind(scaling), "rope_theta": config.get("rope_theta") or 10_000.0}
    return dict(config) if config["model_type"] == "gemma3_text" else {**config, "rope_parameters": rope}


def read_spec(config: Mapping[str, Any]) -> ModelSpec:
    config = text_config(config)
    family = _supported_family(config)
    try:
        return FAMILIES[family].describe({**DEFAULTS.get(family, {}), **config})
    except KeyError as error:
        raise HintRLError(f"The model's config.json lacks {error}.") from error


def _llama(config: Config) -> ModelSpec:
    layer = _llama_layer(config, bias=bool(config.get("attention_bias")))
    return _model(config, [layer] * config["num_hidden_layers"])


def _mistral(config: Config) -> ModelSpec:
    """Llama, with a window in every layer."""
    layer = _with_mixer(_llama_layer(config), window=config["sliding_window"] or 0)
    return _model(config, [layer] * config["num_hidden_layers"])


def _qwen2(config: Config) -> ModelSpec:
    """Llama, with a bias on the queries, keys and values."""
    return _qwen(config, _with_mixer(_llama_layer(config), qkv_bias=True))


def _qwen3(config: Config) -> ModelSpec:
    """Llama, with norms on the queries and keys."""
    layer = _llama_layer(config, bias=bool(config.get("attention_bias")))
    return _qwen(config, _with_head_norms(layer))


def _qwen(config: Config, layer: Layer) -> ModelSpec:
    """The later layers may have a window."""
    window = config["sliding_window"] if config.get("use_sliding_window") else 0
    windowed = _with_mixer(layer, window=window or 0)
    slides = _sliding_layers(config, lambda number: number >= config["max_window_layers"])
    return _model(config, [windowed if sliding else layer for sliding in slides])


def _gemma3(config: Config) -> ModelSpec:
    """Its norms multiply by 1 + w, and follow each part too. Most layers have a window, and a RoPE of their own."""
    llama = _llama_layer(config, bias=bool(config.get("attention_bias")))
    query_scale = math.sqrt(llama.mixer.heads.width / config["query_pre_attn_scalar"])
    layer = Layer(
        norm=replace(llama.norm, offset=1.0),
        mixer=replace(llama.mixer, query_scale=query_scale),
        mlp=replace(llama.mlp, gelu=True),
        output_norms=True,
    )
    layer = _with_head_norms(layer)
    windowed = layer
    if config["sliding_window"]:
        local_rope = Rope(float(config["rope_local_base_freq"]))
        windowed = _with_mixer(layer, window=config["sliding_window"], rope=local_rope)
    slides = _sliding_layers(config, lambda number: (number + 1) % config["sliding_window_pattern"] > 0)
    model = _model(config, [windowed if sliding else layer for sliding in slides])
    return replace(model, embed_scale=math.sqrt(config["hidden_size"]))


FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama),
    "mistral": Family("MistralForCausalLM", _mistral),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3),
    "gemma3_text": Family("Gemma3ForCausalLM", _gemma3, "hidden_activation", "gelu_pytorch_tanh"),
}


def _llama_layer(config: Config, bias: bool = False) -> Layer:
    width = config["hidden_size"]
    query_heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or query_heads
    heads = Heads(kv_heads, query_heads // kv_heads, config.get("head_dim") or width // query_heads)
    return Layer(
        norm=Norm(width, config.get("rms_norm_eps", 1e-6)),
        mixer=Attention(width, heads, _rope(config), qkv_bias=bias, out_bias=bias),
        mlp=Mlp(width, config["intermediate_size"]),
    )


def _with_mixer(layer: Layer, **changes: Any) -> Layer:
    return replace(layer, mixer=replace(layer.mixer, **changes))


def _with_head_norms(layer: Layer) -> Layer:
    return _with_mixer(layer, qk_norm=replace(layer.norm, width=layer.mixer.heads.width))


def _sliding_layers(config: Config, by_default: Callable[[int], bool]) -> list[bool]:
    """For each layer, whether it has the window. `by_default` says so where the config does not list them."""
    numbers = range(config["num_hidden_layers"])
    if config.get("layer_types"):
        return [config["layer_types"][number] == "sliding_attention" for number in numbers]
    return [by_default(number) for number in numbers]


def _model(config: Config, layers: Sequence[Layer]) -> ModelSpec:
    rope = _rope(config)
    stretched = int(rope.factor * rope.original_context) if rope.kind == "yarn" else 0
    return ModelSpec(
        vocab=config["vocab_size"],
        width=config["hidden_size"],
        context=max(config["max_position_embeddings"], stretched),
        layers=tuple(layers),
        final_norm=layers[0].norm,
        tied_head=bool(config.get("tie_word_embeddings")),
    )


def _supported_family(config: Config) -> str:
    name = config.get("model_type", "")
    family = FAMILIES.get(name)
    architectures = config.get("architectures") or [family.architecture if family else name]
    if not family or family.architecture not in architectures:
        raise HintRLError(
            f"The architecture {', '.join(architectures)} (model_type {name!r}) is not supported. "
            f"hintrl runs {', '.join(known.architecture for known in FAMILIES.values())}."
        )
    for feature in UNSUPPORTED:
        if config.get(feature):
            raise HintRLError(f"The model's config.json sets {feature}, which is not supported.")
    activation = config.get(family.activation_key, family.activation)
    if activation != family.activation:
        raise HintRLError(
            f"The model's {family.activation_key} is {activation!r}; only {family.activation!r} is supported."
        )
    return name


def _kind(scaling: Mapping[str, Any]) -> str:
    return scaling.get("rope_type") or scaling.get("type") or "default"


def _rope(config: Config) -> Rope:
    theta = float(config.get("rope_theta") or 10_000)
    scaling: Any = config["rope_scaling"] or {}
    original = scaling.get("original_max_position_embeddings", config["max_position_embeddings"])
    kind = _kind(scaling)
    match kind:
        case "default":
            return Rope(theta)
        case "linear":
            return Rope(theta, kind, scaling["factor"])
        case "llama3":
            return Rope(
                theta,
                kind,
                factor=scaling["factor"],
                original_context=original,
                few_turns=scaling["low_freq_factor"],
                many_turns=scaling["high_freq_factor"],
            )
        case "yarn":
            if scaling.get("mscale") and scaling.get("mscale_all_dim"):
                raise HintRLError("The model's YaRN sets mscale_all_dim, which is not supported.")
            factor = scaling.get("factor") or config["max_position_embeddings"] / original
            return Rope(
                theta,
                kind,
                factor=factor,
                original_context=original,
                few_turns=scaling.get("beta_slow") or 1,
                many_turns=scaling.get("beta_fast") or 32,
                whole_ramp=scaling.get("truncate", True),
                amplitude=scaling.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1)),
            )
    raise HintRLError(f"The RoPE type {kind!r} is not supported. hintrl has default, linear, llama3 and yarn.")
