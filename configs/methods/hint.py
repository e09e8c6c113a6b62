"""HINT with AAPO (arXiv 2510.09388), as released: the gate responds to drift since sampling."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.hint:hint")
    config.loss.affinity_lambda = 1.0
