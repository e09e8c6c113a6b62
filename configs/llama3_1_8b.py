"""Llama-3.1-8B on a v5e-32, with HINT's settings.

hintrl plan --config=llama3_1_8b
"""

from ml_collections import ConfigDict

from hintrl.configs import backbones


def get_config(method: str = "grpo") -> ConfigDict:
    config = backbones.as_in_hint(method)
    config.model.path = "meta-llama/Llama-3.1-8B"
    config.tpu = "v5e-32"
    return config
