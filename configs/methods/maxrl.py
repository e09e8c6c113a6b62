"""MaxRL (arXiv 2602.02710): advantages are divided by the group's mean reward."""

from ml_collections import ConfigDict

from hintrl.configs.methods import grpo


def apply(config: ConfigDict) -> None:
    grpo.apply(config)
    config.loss.advantage = "hintrl.rl.variants:maxrl"
