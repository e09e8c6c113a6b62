"""Qwen2.5-7B-Instruct on a v6e-16, with SAGE's settings.

hintrl plan --config=qwen2_5_7b_instruct
"""

from ml_collections import ConfigDict

from hintrl.configs import backbones


def get_config(method: str = "grpo") -> ConfigDict:
    config = backbones.as_in_sage(method)
    config.model.path = "Qwen/Qwen2.5-7B-Instruct"
    config.tpu = "v6e-16"
    return config
