"""HPT (arXiv 2509.04419): a reference row replaces a collapsed group."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.hpt:hpt")
    config.loss.clip = False
    config.loss.divide_by_std = False
    config.loss.aggregation = "sum"
    config.loss.entropy_weight = 0.001
