"""From a Hugging Face `config.json` to a spec. Whatever the decoder would compute wrongly is refused by name.

A family is a function that says which parts each layer has. docs/families.md shows how to add one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hintrl.errors import HintRLError
from hintrl.model.attention.interface import Heads
from hintrl.model.hf_config import Config, rope_of, text_config
from hintrl.model.parts.attention import Attention
from hintrl.model.parts.delta_net import DeltaNet
from hintrl.model.parts.experts import Experts
from hintrl.model.parts.layer import Layer, Mixer
from hintrl.model.parts.mlp import Mlp
from hintrl.model.parts.norm import Norm
from hintrl.model.recurrence.rule import StateHeads
from hintrl.model.rope import Rope
from hintrl.model.spec import ModelSpec

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"

# Fields that change the output, with the one value that is implemented. Left out or null, they have that value.
FIXED = {
    "mlp_bias": False,
    "quantization_config": {},
    "is_causal": True,
    "use_bidirectional_attention": False,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
}


class Family(NamedTuple):
    architecture: str
    describe: Callable[[Config], ModelSpec]
    activation_key: str = "hidden_act"
    activation: str = "silu"
    implements: tuple[str, ...] = ()  # of the FIXED fields


def read_spec(config: Config) -> ModelSpec:
    config = text_config(config)
    family = _supported_family(config)
    try:
        return FAMILIES[family].describe(config)
    except KeyError as error:
        raise HintRLError(f"The model's config.json lacks {error}.") from error


def _llama(config: Config) -> ModelSpec:
    layer = _layer(config, _attention(config))
    return _model(config, [layer] * config["num_hidden_layers"])


def _mistral(config: Config) -> ModelSpec:
    """Llama without biases, and with a window in every layer, or in those that `layer_types` lists."""
    full = replace(_attention(config), qkv_bias=False, out_bias=False)
    mixers = {FULL: full, SLIDING: replace(full, window=config["sliding_window"] or 0)}
    kinds = _layer_types(config, list(mixers), lambda number: SLIDING)
    return _model(config, [_layer(config, mixers[kind]) for kind in kinds])


def _smollm3(config: Config) -> ModelSpec:
    """Llama, without RoPE in every fourth layer. Those layers may have a window."""
    numbers = range(config["num_hidden_layers"])
    has_rope = config.get("no_rope_layers") or [(n + 1) % config["no_rope_layer_interval"] for n in numbers]
    slides = config.get("use_sliding_window")
    kinds = _layer_types(config, [FULL, SLIDING], lambda number: SLIDING if slides and not has_rope[number] else FULL)
    layers = []
    for number in numbers:
        mixer = _attention(config)
        if not has_rope[number]:
            mixer = replace(mixer, rope=None)
        if kinds[number] == SLIDING:
            mixer = replace(mixer, window=config.get("sliding_window") or 0)
        layers.append(_layer(config, mixer))
    return _model(config, layers)


def _qwen2(config: Config) -> ModelSpec:
    """Llama, with a bias on the queries, keys and values."""
    return _qwen(config, replace(_attention(config), qkv_bias=True, out_bias=False))


def _qwen3(config: Config) -> ModelSpec:
    """Llama, with norms on the queries and keys."""
    return _qwen(config, _with_head_norms(_attention(config), _norm(config)))


def _qwen(config: Config, full: Attention) -> ModelSpec:
    """The later layers may have a window."""
    window = config["sliding_window"] if config.get("use_sliding_window") else 0
    mixers = {FULL: full, SLIDING: replace(full, window=window or 0)}
    kinds = _layer_types(config, list(mixers), lambda n: SLIDING if n >= config["max_window_layers"] else FULL)
    return _model(config, [_layer(config, mixers[kind]) for kind in kinds])


def _qwen3_moe(config: Config) -> ModelSpec:
    """Qwen3, with experts in most layers. A window, if it has one, is in all."""
    window = config["sliding_window"] if config.get("use_sliding_window") else 0
    mixer = replace(_with_head_norms(_attention(config), _norm(config)), window=window or 0)
    dense_layers = config.get("mlp_only_layers") or ()
    layers = []
    for number in range(config["num_hidden_layers"]):
        if number in dense_layers or not _expert_count(config) or (number + 1) % config["decoder_sparse_step"]:
            layers.append(_layer(config, mixer))
        else:
            layers.append(Layer(_norm(config), mixer, _experts(config, bool(config.get("norm_topk_prob")))))
    return _model(config, layers)


def _qwen3_5_moe(config: Config) -> ModelSpec:
    """Qwen3.5, with experts in every layer, and a shared one beside them."""
    shared = Mlp(config["hidden_size"], config["shared_expert_intermediate_size"])
    return _qwen3_5(config, replace(_experts(config, normalises=True), shared=shared))


def _qwen3_5(config: Config, experts: Experts | None = None) -> ModelSpec:
    """Three layers in four are Gated DeltaNet. The fourth is gated attention. Its norms multiply by 1 + w."""
    norm = replace(_norm(config), offset=1.0)
    rope = replace(rope_of(config), share=config["partial_rotary_factor"])
    attention = replace(_with_head_norms(_attention(config), norm), rope=rope, gated=True)
    key_heads = config["linear_num_key_heads"]
    heads = StateHeads(
        keys=key_heads,
        values_per_key=_heads_per(config, "linear_num_value_heads", key_heads),
        key_width=config["linear_key_head_dim"],
        value_width=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
    )
    delta_net = DeltaNet(config["hidden_size"], heads, output_norm=Norm(heads.value_width, norm.epsilon))
    mixers: dict[str, Mixer] = {FULL: attention, LINEAR: delta_net}
    kinds = _layer_types(
        config, list(mixers), lambda n: LINEAR if (n + 1) % config["full_attention_interval"] else FULL
    )
    if FULL not in kinds:
        raise HintRLError(f"The model's layer_types has no {FULL}, and hintrl needs one such layer.")
    mlp = experts or Mlp(config["hidden_size"], config["intermediate_size"])
    return _model(config, [Layer(norm, mixers[kind], mlp) for kind in kinds])


def _olmo3(config: Config) -> ModelSpec:
    """Its norms follow each part, and those of queries and keys span all heads. Layers with a window scale no RoPE."""
    norm = _norm(config)
    full = _attention(config)
    K, Q, H = full.heads
    full = replace(full, q_norm=replace(norm, width=K * Q * H), k_norm=replace(norm, width=K * H))
    local_rope = Rope(float(config["rope_local_base_freq"]))
    mixers = {FULL: full, SLIDING: replace(full, window=config["sliding_window"] or 0, rope=local_rope)}
    kinds = _layer_types(config, list(mixers), lambda number: SLIDING if (number + 1) % 4 else FULL)
    layers = [replace(_layer(config, mixers[kind]), input_norms=False, output_norms=True) for kind in kinds]
    return _model(config, layers)


def _gemma3(config: Config) -> ModelSpec:
    """Its norms multiply by 1 + w, and follow each part too. Most layers have a window, and a RoPE of their own."""
    norm = replace(_norm(config), offset=1.0)
    full = _with_head_norms(_attention(config), norm)
    full = replace(full, query_scale=math.sqrt(full.heads.width / config["query_pre_attn_scalar"]))
    mixers = {FULL: full, SLIDING: full}
    if config["sliding_window"]:
        local_rope = Rope(float(config["rope_local_base_freq"]))
        mixers[SLIDING] = replace(full, window=config["sliding_window"], rope=local_rope)
    kinds = _layer_types(
        config, list(mixers), lambda n: SLIDING if (n + 1) % config["sliding_window_pattern"] else FULL
    )
    mlp = Mlp(config["hidden_size"], config["intermediate_size"], gelu=True)
    model = _model(config, [Layer(norm, mixers[kind], mlp, output_norms=True) for kind in kinds])
    return replace(model, embed_scale=math.sqrt(config["hidden_size"]))


FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama),
    "mistral": Family("MistralForCausalLM", _mistral),
    "ministral": Family("MinistralForCausalLM", _mistral),  # transformers saves a Mistral with `layer_types` as this
    "smollm3": Family("SmolLM3ForCausalLM", _smollm3),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _qwen3_moe),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _qwen3_5, implements=("partial_rotary_factor",)),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", _qwen3_5_moe, implements=("partial_rotary_factor",)),
    "olmo3": Family("Olmo3ForCausalLM", _olmo3),
    "gemma3_text": Family("Gemma3ForCausalLM", _gemma3, "hidden_activation", "gelu_pytorch_tanh"),
}


def _attention(config: Config) -> Attention:
    """Llama's attention, which the other families adapt."""
    width = config["hidden_size"]
    query_heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or query_heads
    queries_per_kv = _heads_per(config, "num_attention_heads", kv_heads)
    heads = Heads(kv_heads, queries_per_kv, config.get("head_dim") or width // query_heads)
    bias = bool(config.get("attention_bias"))
    return Attention(width, heads, rope_of(config), qkv_bias=bias, out_bias=bias)


def _heads_per(config: Config, field: str, key_heads: int) -> int:
    if config[field] % key_heads:
        raise HintRLError(f"The model's {field} ({config[field]}) is no multiple of its {key_heads} key heads.")
    return config[field] // key_heads


def _norm(config: Config) -> Norm:
    return Norm(config["hidden_size"], config.get("rms_norm_eps", 1e-6))


def _layer(config: Config, mixer: Mixer) -> Layer:
    """Llama's, around that mixer."""
    return Layer(_norm(config), mixer, Mlp(config["hidden_size"], config["intermediate_size"]))


def _with_head_norms(mixer: Attention, like: Norm) -> Attention:
    norm = replace(like, width=mixer.heads.width)
    return replace(mixer, q_norm=norm, k_norm=norm)


def _experts(config: Config, normalises: bool) -> Experts:
    count = _expert_count(config)
    chosen = config["num_experts_per_tok"]
    if not 0 < chosen <= count:
        raise HintRLError(f"The model's num_experts_per_tok is {chosen}, and it has {count} experts.")
    return Experts(config["hidden_size"], config["moe_intermediate_size"], count, chosen, normalises)


def _expert_count(config: Config) -> int:
    """transformers 5 saves Qwen3's under another name than it was published with."""
    return config["num_local_experts" if "num_local_experts" in config else "num_experts"]


def _layer_types(config: Config, known: Sequence[str], by_default: Callable[[int], str]) -> list[str]:
    """The kind of each layer. `by_default` gives it where the config does not list them."""
    depth = config["num_hidden_layers"]
    kinds = config.get("layer_types") or [by_default(number) for number in range(depth)]
    if len(kinds) < depth:
        raise HintRLError(f"The model's layer_types lists {len(kinds)} layers, and num_hidden_layers is {depth}.")
    for kind in kinds:
        if kind not in known:
            raise HintRLError(f"The model's layer_types has {kind!r}. Its family has only {' and '.join(known)}.")
    return kinds[:depth]


def _model(config: Config, layers: Sequence[Layer]) -> ModelSpec:
    rope = rope_of(config)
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
    for field, implemented in FIXED.items():
        if field not in family.implements and config.get(field) not in (None, implemented):
            raise HintRLError(f"The model's config.json sets {field}, which is not supported.")
    activation = config.get(family.activation_key, family.activation)
    if activation != family.activation:
        raise HintRLError(
            f"The model's {family.activation_key} is {activation!r}; only {family.activation!r} is supported."
        )
    return name
