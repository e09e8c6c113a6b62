"""SDAR (arXiv 2605.15155): the current weights, under the hint, add a small gated term to GRPO's loss."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.sdar:sdar")
    config.loss.function = "hintrl.rl.variants:sdar"
    config.loss.teacher = "current"
    config.loss.divergence = "none"
    config.loss.aggregation = "token"
