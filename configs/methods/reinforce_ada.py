"""Reinforce-Ada (arXiv 2510.04996): sample until a group has both kinds."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.reinforce_ada:reinforce_ada")
    config.loss.clip_high = 0.28
    config.loss.dual_clip = 10.0
    config.loss.aggregation = "token"
