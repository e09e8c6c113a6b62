"""Small models and tokenizers for tests."""

import json

import jax
import numpy as np
import tokenizers

from hintrl.model.decoder import Decoder
from hintrl.model.families import read_spec
from hintrl.parallel.layout import make_layout

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
CORPUS = ["What is 2 + 3?\n\nHint: add them.\n\nReason step by step.", "user\nassistant\nsystem\nthe answer is 12"] * 4
SIZES = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
GEMMA = {
    **{"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 40, "pad_token_id": None},
    **{"layer_types": ["sliding_attention", "full_attention"], "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
QWEN3_MOE = {**EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1], "head_dim": 16}
QWEN3_5_MOE = {**QWEN3_5, **EXPERTS, "shared_expert_intermediate_size": 16}
OLMO3 = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": None}
OLMO3["rope_scaling"] = YARN
SMOLLM3 = {"no_rope_layer_interval": 2, "pad_token_id": None}


def byte_tokenizer(template=CHATML, special=("<|im_start|>", "<|im_end|>"), plain=(), bos=None, eos="<|im_end|>"):
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_special_tokens(list(special))
    backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in plain])
    if bos:
        ids = [(bos, backend.token_to_id(bos))]
        backend.post_processor = tokenizers.processors.TemplateProcessing(single=f"{bos} $A", special_tokens=ids)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=template
    )


def save_reference_model(folder, family="Llama", shard_size="1GB", dtype="float32", edit=None, **config):
    """A random model that transformers builds and saves, with norms and biases that are not at their defaults."""
    import torch
    import transformers

    torch.manual_seed(0)
    kind = f"{family}Text" if family in ("Gemma3", "Qwen3_5", "Qwen3_5Moe") else family
    config = getattr(transformers, f"{kind}Config")(**{**SIZES, "bos_token_id": None, "eos_token_id": 301, **config})
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    disturb(model)
    if edit:
        edit(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


def save_model_that_sees_images(folder, family, **text_fields):
    """It returns transformers' model. Qwen3.5's has a head for drafting too, and is tied at the top level."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    vision = {"hidden_size": 8, "intermediate_size": 8}
    if family == "Gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
        own = {"mm_tokens_per_image": 4}
    else:
        vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": SIZES["hidden_size"]}
        own = {"tie_word_embeddings": True}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(text_config=SIZES | text_fields, vision_config=vision, **own)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()
    disturb(model)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    if family != "Gemma3":
        weights = folder / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
        save_file({**tensors, "mtp.layers.0.mlp.up_proj.weight": torch.ones(2, 2)}, weights, {"format": "pt"})
        saved = json.loads((folder / "config.json").read_text())
        if "tie_word_embeddings" not in text_fields:
            del saved["text_config"]["tie_word_embeddings"]
        (folder / "config.json").write_text(json.dumps(saved))
    return model


def disturb(model):
    import torch

    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # as transformers draws it, a state would be forgotten within a few tokens
            weight.data.uniform_(-6, -1)
        weight.data += 0.2 * torch.randn_like(weight)


def reference_logits(folder, tokens):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor(np.asarray(tokens))).logits.numpy()


def plain_logits(model, params, tokens, mask=None):
    tokens = np.asarray(tokens, np.int32)
    return np.asarray(_apply(model, {"params": params}, tokens, np.ones(tokens.shape, bool) if mask is None else mask))


_apply = jax.jit(Decoder.apply, static_argnums=0)


def plain_log_probs(model, params, prompt, response, temperature=1.0):
    """From one full pass over prompt and response, padded to a fixed length so that it compiles once."""
    tokens = [*prompt, *response]
    logits = plain_logits(model, params, [tokens + [0] * (-len(tokens) % 64)])[0, len(prompt) - 1 : len(tokens) - 1]
    return np.asarray(jax.nn.log_softmax(logits / temperature))[np.arange(len(response)), list(response)]


def random_model(fsdp=1, tensor=1, support=None, dtype="float32", remat=False, **config):
    spec = read_spec({"model_type": "qwen2", **SIZES, "vocab_size": 40, **config})
    model = Decoder(spec, make_layout(fsdp, tensor), support or spec.vocab, dtype, remat)
    rng = np.random.default_rng(0)
    params = {
        name: (name.endswith("norm") + 0.2 * rng.standard_normal(weight.shape)).astype(np.float32)
        for name, weight in spec.weights().items()
    }
    return model, jax.device_put(params, model.shardings(params))


def bigram_model(logits, support=None):
    """A decoder whose logits after token i are `logits[i]`."""
    vocab = len(logits)
    sizes = {"vocab_size": vocab, "hidden_size": vocab, "head_dim": 2, "rms_norm_eps": 1e-12}
    model, params = random_model(support=support, **sizes)
    params = {name: np.zeros_like(weight) for name, weight in params.items()}
    params.update(embed=np.eye(vocab), final_norm=np.full(vocab, vocab**-0.5), head=np.transpose(logits))
    params = {name: np.asarray(weight, np.float32) for name, weight in params.items()}
    return model, jax.device_put(params, model.shardings(params))


def chain_model(successors, vocab):
    """Always follows token i with `successors[i]`."""
    logits = np.zeros((vocab, vocab))
    logits[list(successors), list(successors.values())] = 60
    return bigram_model(logits)


def save_talker(folder, tokenizer, favourites, family="Qwen2", steadiness=30, **config):
    """A random model that writes little but the `favourites`, each one token, with odds that depend on its context."""
    import torch
    import transformers

    save_reference_model(folder, family, eos_token_id=tokenizer.eos_token_id, **config)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = steadiness  # the higher, the less it heeds its context
        model.lm_head.weight[:, 0] = -2
        for text in favourites:
            (token,) = tokenizer.encode(text, add_special_tokens=False)
            model.lm_head.weight[token, 0] = 2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
