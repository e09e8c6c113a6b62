"""What every run of the study shares."""

from ml_collections import ConfigDict

from hintrl.configs import cpu


def get_config(method: str = "grpo") -> ConfigDict:
    config = cpu.get_config(method)
    config.steps = 10_000  # a budget ends the run
    config.model.dtype = "float32"
    config.model.remat = False
    config.lora.rank = 16

    config.prompt.system = "Be brief."
    config.prompt.instruction = ""
    config.prompt.max_tokens = 96
    config.rollout.max_new_tokens = 10
    config.rollout.chunk_tokens = 8
    config.optim.buffer_tokens = 256
    config.optim.logit_chunk = 128

    config.teacher.max_tokens = 32
    if "max_hint_tokens" in config.method:
        config.method.max_hint_tokens = 48

    config.eval.every_steps = 8
    config.checkpoint.every_steps = 0
    config.checkpoint.every_minutes = 5.0
    config.checkpoint.keep_best = False
    return config
