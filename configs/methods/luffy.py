"""LUFFY (arXiv 2504.14945): the reference solution joins each group, under the shaped loss."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.luffy:luffy")
    config.loss.clip = False
    config.loss.divide_by_std = False
    config.loss.aggregation = "constant"
    config.loss.entropy_weight = 0.001
