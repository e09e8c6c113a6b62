"""Qwen2.5-7B on one machine of eight H100s, with HINT's settings. It has not been run on one.

hintrl plan --config=qwen2_5_7b_h100
"""

from ml_collections import ConfigDict

from hintrl.configs import qwen2_5_7b


def get_config(method: str = "grpo") -> ConfigDict:
    config = qwen2_5_7b.get_config(method)
    config.tpu = "h100-8"
    config.model.remat_policy = "products"  # the cards have room for them, which spares a forward pass
    return config
