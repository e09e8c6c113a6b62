"""GHPO (arXiv 2507.10628): on collapse, a ladder of the solution's openings."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.ghpo:ghpo")
    config.loss.aggregation = "token"
