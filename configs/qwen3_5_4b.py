"""Qwen3.5-4B on a v6e-16, with the settings of `qwen3_4b`. The family was tested on random weights only.

hintrl plan --config=qwen3_5_4b
"""

from ml_collections import ConfigDict

from hintrl.configs import qwen3_4b


def get_config(method: str = "grpo") -> ConfigDict:
    config = qwen3_4b.get_config(method)
    config.model.path = "Qwen/Qwen3.5-4B"
    return config
