"""HATCH (arXiv 2609.34975): the policy writes hints, and is trained both to write and to use them."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.hatch:hatch")
    config.loss.function = "hintrl.rl.variants:hatch"
    config.loss.clip_high = 0.28
    config.loss.aggregation = "token"
