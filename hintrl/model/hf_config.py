"""A Hugging Face `config.json`, in the one spelling that the families read, and its RoPE."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from hintrl.errors import HintRLError
from hintrl.model.rope import Rope

Config = Mapping[str, Any]


class LanguageModel(NamedTuple):
    """The part of a model that also sees images."""

    model_type: str
    architecture: str
    outer_keys: tuple[str, ...]  # these count where they stand beside `text_config`


LANGUAGE_MODELS = {
    "gemma3": LanguageModel("gemma3_text", "Gemma3ForCausalLM", ("eos_token_id", "quantization_config")),
    "qwen3_5": LanguageModel("qwen3_5_text", "Qwen3_5ForCausalLM", ("tie_word_embeddings", "quantization_config")),
    "qwen3_5_moe": LanguageModel(
        "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", ("tie_word_embeddings", "quantization_config")
    ),
}

# What transformers takes where a config is silent. Gemma's published ones leave much out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "ministral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    "qwen3": {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
    "qwen3_5_text": {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    "qwen3_moe": {"num_key_value_heads": 4, "sliding_window": 4096, "decoder_sparse_step": 1},
    "olmo3": {"rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": 5e5, "rope_local_base_freq": 5e5},
    "smollm3": {"num_key_value_heads": 4, "rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": True},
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
DEFAULTS["qwen3_5_moe_text"] = {**DEFAULTS["qwen3_5_text"], "num_key_value_heads": 2}


def sees_images(config: Config) -> bool:
    return config.get("model_type") in LANGUAGE_MODELS and "text_config" in config


def text_config(config: Config) -> dict[str, Any]:
    """The language model's config, with its family's defaults, and with RoPE spelt as transformers 4 does."""
    if sees_images(config):
        config = _without_images(config)
    older = {key: value for key, value in config.items() if key != "rope_parameters"}
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if "sliding_attention" in rope:
        local = rope["sliding_attention"]
        if _kind(local) != "default":
            raise HintRLError("The model's config.json scales RoPE in its sliding layers, which is not supported.")
        if "rope_theta" in local:
            older["rope_local_base_freq"] = local["rope_theta"]
        rope = dict(rope.get("full_attention") or {})
    for key in ("rope_theta", "partial_rotary_factor"):
        value = rope.pop(key, None)
        if value:
            older[key] = value
    defaults = DEFAULTS.get(config.get("model_type", ""), {})
    return {**defaults, **older, "rope_scaling": rope if _kind(rope) != "default" else None}


def with_overrides(config: Config, context: int = 0, rope_theta: float = 0, rope_scaling: str = "") -> dict[str, Any]:
    """The config with another context, RoPE base or scaling (as JSON). 0 or empty keeps the model's own."""
    given = {
        "max_position_embeddings": context,
        "rope_theta": rope_theta,
        "rope_scaling": json.loads(rope_scaling or "{}"),
    }
    return {**text_config(config), **{key: value for key, value in given.items() if value}}


def for_export(config: Config) -> dict[str, Any]:
    """The config with RoPE in both spellings. transformers 4 would miss version 5's, and take a base of 10,000."""
    scaling = config["rope_scaling"] or {}
    rope = {**scaling, "rope_type": _kind(scaling), "rope_theta": config.get("rope_theta") or 10_000.0}
    if config["model_type"] == "olmo3":
        local = {"rope_type": "default", "rope_theta": config["rope_local_base_freq"]}
        return {**config, "rope_parameters": {"full_attention": rope, "sliding_attention": local}}
    return dict(config) if config["model_type"] == "gemma3_text" else {**config, "rope_parameters": rope}


def _without_images(config: Config) -> dict[str, Any]:
    inner = LANGUAGE_MODELS[config["model_type"]]
    outer = {key: config[key] for key in inner.outer_keys if key in config}
    return {**config["text_config"], **outer, "model_type": inner.model_type, "architectures": [inner.architecture]}


def _kind(scaling: Mapping[str, Any]) -> str:
    return scaling.get("rope_type") or scaling.get("type") or "default"


def rope_of(config: Config) -> Rope:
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
