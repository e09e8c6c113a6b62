"""Dr. GRPO (arXiv 2503.20783): GRPO without its biases toward short answers and lopsided groups."""

from ml_collections import ConfigDict

from hintrl.configs.methods import grpo


def apply(config: ConfigDict) -> None:
    grpo.apply(config)
    config.loss.divide_by_std = False
    config.loss.aggregation = "constant"
