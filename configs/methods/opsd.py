"""OPSD (arXiv 2601.18734): self-distillation under the reference solution."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.opsd:opsd")
    config.loss.teacher = "initial"
    config.loss.divergence = "jensen_shannon"
    config.loss.aggregation = "token"
