"""Scaf-GRPO (arXiv 2510.19807): on collapse, one hinted success replaces one failure."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.scaf_grpo:scaf_grpo")
    config.loss.aggregation = "token"
