"""Rejection-sampling fine-tuning: supervised on the policy's own correct rollouts."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.rft:rft")
