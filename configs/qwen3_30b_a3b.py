"""Qwen3-30B-A3B on a v6e-64, with the settings of `qwen3_4b`. The family was tested on random weights only.

hintrl plan --config=qwen3_30b_a3b
"""

from ml_collections import ConfigDict

from hintrl.configs import qwen3_4b


def get_config(method: str = "grpo") -> ConfigDict:
    config = qwen3_4b.get_config(method)
    config.model.path = "Qwen/Qwen3-30B-A3B"
    config.tpu = "v6e-64"
    return config
