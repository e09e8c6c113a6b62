"""CISPO (arXiv 2506.13585): the ratio is a capped weight, so every token keeps a gradient."""

from ml_collections import ConfigDict

from hintrl.configs.methods import grpo


def apply(config: ConfigDict) -> None:
    grpo.apply(config)
    config.loss.objective = "cispo"
    config.loss.aggregation = "token"
