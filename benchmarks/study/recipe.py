"""What every run of the study shares."""

from ml_collections import ConfigDict

from benchmarks.study import planting
from hintrl.configs import cpu


def get_config(method: str = "grpo") -> ConfigDict:
    config = cpu.get_config(method)
    config.steps = 10_000  # a budget ends the run
    config.model.dtype = "float32"
    config.model.remat = False
    config.lora.rank = 16

    config.prompt.chat_template = False  # it would be a third of each prompt
    config.prompt.instruction = ""
    config.prompt.hint_after = planting.HINTED
    config.prompt.max_tokens = 128
    config.rollout.max_new_tokens = 64

    config.optim.learning_rate = 2e-4
    config.optim.buffer_tokens = 256
    config.optim.logit_chunk = 128

    if method == "sage":
        config.method.write_template = planting.WRITE_LEVELS
        config.method.parser = "benchmarks.study.planting:parse_levels"
        config.method.max_hint_tokens = 40

    config.eval.every_steps = 0
    config.checkpoint.every_steps = 0
    config.checkpoint.every_minutes = 5.0
    config.checkpoint.keep_best = False
    return config
