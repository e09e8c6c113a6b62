"""The untouched SmolLM2-135M-Instruct learns to add up in steps. Its problems are generated, and it needs no teacher.

hintrl train --config=everyday:prefix_joined --workdir=runs/sums
"""

from ml_collections import ConfigDict

from hintrl.configs import cpu


def get_config(method: str = "grpo") -> ConfigDict:
    config = cpu.get_config(method)
    config.steps = 100
    config.max_flops = 3e13  # about 25 steps of prefix_joined
    config.lora.rank = 16
    config.optim.learning_rate = 3e-4
    config.optim.decay = "linear"  # at a constant rate, such small batches keep the accuracy swinging
    config.optim.final_fraction = 0.1

    config.data.train = "hintrl.demo.everyday:problem"
    config.prompt.instruction = 'End with "The answer is" and the number.'
    config.reward.extract = "stated"  # so that working which merely ends on the right number does not count

    config.prompt.max_tokens = 192
    config.rollout.max_new_tokens = 64
    config.rollout.temperature = 0.7

    config.eval.every_steps = 5
    config.checkpoint.keep_best = False
    return config
