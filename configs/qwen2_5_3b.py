"""Qwen2.5-3B on a v5e-16, with HINT's settings.

hintrl plan --config=qwen2_5_3b
"""

from ml_collections import ConfigDict

from hintrl.configs import backbones


def get_config(method: str = "grpo") -> ConfigDict:
    config = backbones.as_in_hint(method)
    config.model.path = "Qwen/Qwen2.5-3B"
    config.tpu = "v5e-16"
    return config
