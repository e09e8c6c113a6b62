"""SRPO's RL stage (arXiv 2506.01713), text only: a reward for reflecting, and no hint."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.srpo:srpo")
