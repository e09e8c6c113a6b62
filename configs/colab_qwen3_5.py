"""Qwen3.5-0.8B with LoRA on one v5e chip, with the settings of `colab`. The family was tested on random weights only.

hintrl train --config=colab_qwen3_5:sage --workdir=runs/colab
"""

from ml_collections import ConfigDict

from hintrl.configs import colab


def get_config(method: str = "grpo") -> ConfigDict:
    config = colab.get_config(method)
    config.model.path = "Qwen/Qwen3.5-0.8B"
    config.prompt.thinking = False  # thinking would not end within the cap
    return config
