"""OC-GRPO (arXiv 2607.19313): a ladder of the solution's openings, trained bare with a correction."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.ghpo:oc_grpo")
    config.loss.function = "hintrl.rl.variants:oc_grpo"
