"""DAPO (arXiv 2503.14476): groups of constant correctness are replaced by fresh problems."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.dapo:dapo")
    config.rollout.max_rounds = 10
    config.loss.clip_high = 0.28
    config.loss.aggregation = "token"
