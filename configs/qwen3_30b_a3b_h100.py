"""Qwen3-30B-A3B with LoRA on one machine of eight H100s. The family was tested on random weights only.

hintrl plan --config=qwen3_30b_a3b_h100
"""

from ml_collections import ConfigDict

from hintrl.configs import qwen3_30b_a3b


def get_config(method: str = "grpo") -> ConfigDict:
    config = qwen3_30b_a3b.get_config(method)
    config.tpu = "h100-8"
    config.model.remat_policy = "products"  # the cards have room for them, which spares a forward pass
    config.lora.rank = 16
    config.optim.learning_rate = 1e-5
    return config
