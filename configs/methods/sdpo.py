"""SDPO (arXiv 2601.20802): self-distillation under a correct rollout, or under feedback."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.sdpo:sdpo")
    config.loss.function = "hintrl.rl.variants:sdpo"
    config.loss.teacher = "average"
    config.loss.divergence = "jensen_shannon"
    config.loss.divergence_top_k = 100
    config.loss.gap_weight_cap = 2.0
