"""Llama-3.2-3B-Instruct on a v5e-16, with SAGE's settings.

hintrl plan --config=llama3_2_3b_instruct
"""

from ml_collections import ConfigDict

from hintrl.configs import backbones


def get_config(method: str = "grpo") -> ConfigDict:
    config = backbones.as_in_sage(method)
    config.model.path = "meta-llama/Llama-3.2-3B-Instruct"
    config.tpu = "v5e-16"
    return config
