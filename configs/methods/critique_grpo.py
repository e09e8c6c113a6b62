"""Critique-GRPO (arXiv 2506.03106): a refinement joins each group, under LUFFY's loss."""

from ml_collections import ConfigDict

from hintrl.configs.methods import luffy, use_function


def apply(config: ConfigDict) -> None:
    luffy.apply(config)
    use_function(config, "hintrl.methods.critique_grpo:critique_grpo")
