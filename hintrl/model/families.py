"""From a Hugging Face `config.json` to a spec. Whatever the decoder would compute wrongly is refused by name."""

import json
import math
from collections.abc import Mapping
from typing import Any

from hintrl.errors import HintRLError
from hintrl.model.rope import Rope
from hintrl.model.spec import ModelSpec

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
}
# What transformers takes where a config is silent. Gemma's published ones leave much out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096},
    "qwen2": {"sliding_window": 4096, "max_window_layers": 28},
    "qwen3": {"sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
    "gemma3_text": {
        **{"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
        **{"max_position_embeddings": 131_072, "query_pre_attn_scalar": 256, "tie_word_embeddings": True},
        **{"sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    },
}
UNSUPPORTED = (
    *("mlp_bias", "quantization_config", "use_bidirectional_attention"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
)


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's config, with RoPE spelt as transformers 4 does."""
    if config.get("model_type") == "gemma3" and "text_config" in config:  # its images' encoder is left out
        shared = {key: config[key] for key in ("eos_token_id", "quantization_config") if key in config}
        config = {
            **config["text_config"],
            **shared,
            "model_type": "gemma3_text",
            "architectures": ["Gemma3ForCausalLM"],
        }
    older = {key: value for key, value in config.items() if key != "rope_parameters"}
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if "sliding_attention" in rope:
        local, rope = rope["sliding_attention"], dict(rope.get("full_attention") or {})
        if _kind(local) != "default":
            raise HintRLError("The model's config.json scales RoPE in its sliding layers, which is not supported.")
        older["rope_local_base_freq"] = local.get("rope_theta", 1e4)
    if rope.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        raise HintRLError("The model's config.json sets partial_rotary_factor, which is not supported.")
    if theta := rope.pop("rope_theta", None):
        older["rope_theta"] = theta
    if config.get("model_type") == "gemma3_text":
        older = {**DEFAULTS["gemma3_text"], **older}
    return {**older, "rope_scaling": rope if _kind(rope) != "default" else None}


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
    family = _supported_family(config := text_config(config))
    config, gemma = {**DEFAULTS.get(family, {}), **config}, family == "gemma3_text"
    try:
        heads, rope = config["num_attention_heads"], _rope(config)
        head_width = config.get("head_dim") or config["hidden_size"] // heads
        bias = bool(config.get("attention_bias")) and family not in ("qwen2", "mistral")
        windowed = _windowed_layers(family, config)
        return ModelSpec(
            vocab=config["vocab_size"],
            width=config["hidden_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_width=head_width,
            mlp_width=config["intermediate_size"],
            context=max(
                config["max_position_embeddings"], int(rope.factor * rope.original_context) * (rope.kind == "yarn")
            ),
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            rope=rope,
            tied_head=bool(config.get("tie_word_embeddings")),
            qkv_bias=bias or family == "qwen2",
            out_bias=bias,
            qk_norm=gemma or family == "qwen3",
            window=config["sliding_window"] if windowed else 0,
            windowed_layers=windowed,
            window_rope=Rope(float(config["rope_local_base_freq"])) if gemma else rope,
            gelu=gemma,
            output_norms=gemma,
            norm_offset=float(gemma),
            embed_scale=math.sqrt(config["hidden_size"]) if gemma else 1.0,
            query_scale=math.sqrt(head_width / config["query_pre_attn_scalar"]) if gemma else 1.0,
        )
    except KeyError as error:
        raise HintRLError(f"The model's config.json lacks {error}.") from error


def _supported_family(config: Mapping[str, Any]) -> str:
    family = config.get("model_type", "")
    architectures = config.get("architectures") or [FAMILIES.get(family, family)]
    if FAMILIES.get(family) not in architectures:
        raise HintRLError(
            f"The architecture {', '.join(architectures)} (model_type {family!r}) is not supported. "
            f"hintrl runs {', '.join(FAMILIES.values())}."
        )
    for feature in UNSUPPORTED:
        if config.get(feature):
            raise HintRLError(f"The model's config.json sets {feature}, which is not supported.")
    key, wanted = ("hidden_activation", "gelu_pytorch_tanh") if family == "gemma3_text" else ("hidden_act", "silu")
    if config.get(key, wanted) != wanted:
        raise HintRLError(f"The model's {key} is {config[key]!r}; only {wanted!r} is supported.")
    return family


def _windowed_layers(family: str, config: Mapping[str, Any]) -> tuple[int, ...]:
    layers, qwen = range(config["num_hidden_layers"]), family.startswith("qwen")
    if family == "llama" or not config["sliding_window"] or (qwen and not config.get("use_sliding_window")):
        return ()
    if family == "mistral":
        return tuple(layers)
    if kinds := config.get("layer_types"):
        return tuple(n for n in layers if kinds[n] == "sliding_attention")
    return tuple(
        n for n in layers if (n >= config["max_window_layers"] if qwen else (n + 1) % config["sliding_window_pattern"])
    )


def _kind(scaling: Mapping[str, Any]) -> str:
    return scaling.get("rope_type") or scaling.get("type") or "default"


def _rope(config: Mapping[str, Any]) -> Rope:
    theta, scaling = float(config.get("rope_theta") or 10_000), config["rope_scaling"] or {}
    original = scaling.get("original_max_position_embeddings", config["max_position_embeddings"])
    match kind := _kind(scaling):
        case "default":
            return Rope(theta)
        case "linear":
            return Rope(theta, kind, scaling["factor"])
        case "llama3":
            return Rope(
                theta, kind, scaling["factor"], original, (scaling["low_freq_factor"], scaling["high_freq_factor"])
            )
        case "yarn":
            if scaling.get("mscale") and scaling.get("mscale_all_dim"):
                raise HintRLError("The model's YaRN sets mscale_all_dim, which is not supported.")
            factor = scaling.get("factor") or config["max_position_embeddings"] / original
            amplitude = scaling.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
            turns = scaling.get("beta_slow") or 1, scaling.get("beta_fast") or 32
            return Rope(theta, kind, factor, original, turns, scaling.get("truncate", True), amplitude)
    raise HintRLError(f"The RoPE type {kind!r} is not supported. hintrl has default, linear, llama3 and yarn.")
