"""Qwen3-4B on a v6e-16, with SAGE's settings.

hintrl plan --config=qwen3_4b
"""

from ml_collections import ConfigDict

from hintrl.configs import backbones


def get_config(method: str = "grpo") -> ConfigDict:
    config = backbones.as_in_sage(method)
    config.model.path = "Qwen/Qwen3-4B"
    config.tpu = "v6e-16"
    config.rollout.group_size = 4
    config.prompt.thinking = False  # thinking would not end within the cap
    return config
