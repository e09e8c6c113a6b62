"""Qwen2.5-7B on a v5e-32, with HINT's settings.

hintrl plan --config=qwen2_5_7b
"""

from ml_collections import ConfigDict

from hintrl.configs import backbones


def get_config(method: str = "grpo") -> ConfigDict:
    config = backbones.as_in_hint(method)
    config.model.path = "Qwen/Qwen2.5-7B"
    config.tpu = "v5e-32"
    return config
