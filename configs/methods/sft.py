"""Supervised fine-tuning on the reference solutions, or on chats."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.sft:sft")
    config.data.supervised = True
