"""DeepSeek-R1-Distill-Qwen-1.5B on a v5e-16, with SAGE's settings, since MENTOR's are not known.

hintrl plan --config=r1_distill_qwen_1_5b
"""

from ml_collections import ConfigDict

from hintrl.configs import backbones


def get_config(method: str = "grpo") -> ConfigDict:
    config = backbones.as_in_sage(method)
    config.model.path = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
    config.tpu = "v5e-16"
    return config
