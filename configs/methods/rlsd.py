"""RLSD (arXiv 2604.03128): a teacher that knows the answer weights each token's advantage."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.rlsd:rlsd")
    config.loss.function = "hintrl.rl.variants:rlsd"
    config.loss.teacher = "copy"
    config.loss.divergence = "none"
    config.loss.clip_high = 0.28
    config.loss.dual_clip = 3.0
    config.loss.aggregation = "token"
