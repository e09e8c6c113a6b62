"""Qwen2.5-0.5B with LoRA on one v5e chip, on GSM8K at 1,024 tokens.

    hintrl train --config=colab:sage --workdir=runs/colab

A 1.5B model fits too. So does training in full (--config.lora.rank=0 --config.optim.learning_rate=1e-6), but each
save then takes 6 GB, and a free Drive counts those in its trash.
"""

from ml_collections import ConfigDict

from hintrl.configs import base


def get_config(method: str = "grpo") -> ConfigDict:
    config = base.get_config(method)
    config.tpu = "v5e-1"
    config.model.path = "Qwen/Qwen2.5-0.5B"
    config.lora.rank = 16
    config.optim.learning_rate = 2e-5
    config.data.train = "hf:openai/gsm8k:main@train"
    config.data.hold_out_cap = 128
    config.prompt.max_tokens = 384
    config.rollout.max_new_tokens = 640
    config.rollout.problems_per_step = 16
    config.optim.buffer_tokens = 4096
    config.optim.logit_chunk = 256
    config.teacher.max_tokens = 512
    config.teacher.max_prompt_tokens = 1536
    if "max_hint_tokens" in config.method:
        config.method.max_hint_tokens = 512
    config.checkpoint.keep_last = 2  # Drive uploads late: the older one must outlive the upload of the newer
    return config
