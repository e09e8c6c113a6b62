"""What the recipes of the papers' backbones share.

They sample each step with its own weights, as the papers do. Add --config.rollout.look_ahead=1 for a faster step, above
all with hints, if tokens that are one step stale are acceptable.
"""

from ml_collections import ConfigDict

from hintrl.configs import base

DAPO_MATH = "hf:open-r1/DAPO-Math-17k-Processed:en@train"
SAGE_TRAIN = "hf://datasets/baohao/sage_train/train.parquet"


def as_in_hint(method: str) -> ConfigDict:
    """G 8, 64 groups an update, 3,000 new tokens at temperature 0.9, and 10 epochs of 10,000 problems."""
    config = base.get_config(method)
    config.steps = 782
    config.data.train = DAPO_MATH
    config.rollout.temperature = 0.9
    config.rollout.chunk_tokens = 32
    config.optim.buffer_tokens = 8192
    config.loss.log_entropy = True
    config.eval.temperature = 0.6
    return config


def as_in_sage(method: str) -> ConfigDict:
    """G 8, 128 problems in 2 updates, 2,048 + 8,192 tokens at temperature 1, and 500 steps."""
    config = base.get_config(method)
    config.steps = 500
    config.data.train = SAGE_TRAIN
    config.prompt.max_tokens = 2048
    config.rollout.max_new_tokens = 8192
    config.rollout.chunk_tokens = 32
    config.optim.buffer_tokens = 10240
    config.optim.weight_decay = 0.01
    if config.loss.objective == "ppo":
        config.loss.dual_clip = 3.0
    return config
