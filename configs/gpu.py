"""Qwen2.5-0.5B, trained in full on one NVIDIA GPU of 24 GB, Ampere or later. It has not been run on one.

hintrl train --config=gpu:sage --workdir=runs/gpu
"""

from ml_collections import ConfigDict

from hintrl.configs import colab


def get_config(method: str = "grpo") -> ConfigDict:
    config = colab.get_config(method)
    config.tpu = ""
    config.lora.rank = 0
    config.optim.learning_rate = 1e-6
    config.model.attention = "cudnn"
    return config
