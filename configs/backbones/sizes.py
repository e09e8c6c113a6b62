"""The sizes in each backbone's own `config.json`, so that `hintrl plan` needs no download. Only it reads them."""

from typing import Any


def _sizes(family: str, *numbers: int, tied: bool) -> dict[str, Any]:
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
    )
    keys = [*names.split(), "max_position_embeddings"]
    return {"model_type": family, "tie_word_embeddings": tied, **dict(zip(keys, numbers, strict=True))}


def _qwen3_5(*numbers: int, value_heads: int) -> dict[str, Any]:
    """From other trainers' copies of its configs. The 4B's 16 key heads are transformers' default, not confirmed."""
    return {**_sizes("qwen3_5_text", *numbers, 256, 248320, 262144, tied=True), "linear_num_value_heads": value_heads}


SIZES = {
    "Qwen/Qwen2.5-0.5B": _sizes("qwen2", 896, 4864, 24, 14, 2, 64, 151936, 32768, tied=True),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": _sizes(
        "qwen2", 1536, 8960, 28, 12, 2, 128, 151936, 131072, tied=False
    ),
    "Qwen/Qwen2.5-3B": _sizes("qwen2", 2048, 11008, 36, 16, 2, 128, 151936, 32768, tied=True),
    "Qwen/Qwen2.5-7B": _sizes("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, 131072, tied=False),
    "Qwen/Qwen2.5-7B-Instruct": _sizes("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, 32768, tied=False),
    "Qwen/Qwen2.5-Math-7B": _sizes("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, 4096, tied=False),
    "Qwen/Qwen3-4B": _sizes("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, 40960, tied=True),
    "Qwen/Qwen3-32B": _sizes("qwen3", 5120, 25600, 64, 64, 8, 128, 151936, 40960, tied=False),
    "Qwen/Qwen3-30B-A3B": {
        **_sizes("qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151936, 40960, tied=False),
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    },
    "Qwen/Qwen3.5-0.8B": _qwen3_5(1024, 3584, 24, 8, 2, value_heads=16),
    "Qwen/Qwen3.5-4B": _qwen3_5(2560, 9216, 32, 16, 4, value_heads=32),
    "meta-llama/Llama-3.2-3B-Instruct": _sizes("llama", 3072, 8192, 28, 24, 8, 128, 128256, 131072, tied=True),
    "meta-llama/Llama-3.1-8B": _sizes("llama", 4096, 14336, 32, 32, 8, 128, 128256, 131072, tied=False),
}

# The median response early in training, in tokens: our reading of published curves.
MEDIAN_LENGTHS = {
    "Qwen/Qwen2.5-0.5B": 250,
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": 3500,
    "Qwen/Qwen2.5-3B": 700,
    "Qwen/Qwen2.5-7B": 700,
    "Qwen/Qwen2.5-7B-Instruct": 900,
    "Qwen/Qwen2.5-Math-7B": 700,
    "Qwen/Qwen3-4B": 2400,
    "Qwen/Qwen3-30B-A3B": 2400,  # assumed: Qwen3-4B's
    "Qwen/Qwen3.5-0.8B": 250,  # assumed: Qwen2.5-0.5B's, on the same data
    "Qwen/Qwen3.5-4B": 2400,  # assumed: Qwen3-4B's
    "meta-llama/Llama-3.2-3B-Instruct": 900,
    "meta-llama/Llama-3.1-8B": 600,
}
