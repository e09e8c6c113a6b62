"""On-policy distillation from a second model, which `loss.teacher_model` names."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.distil:distil")
    config.loss.function = "hintrl.rl.variants:distil"
    config.loss.teacher = "model"
    config.loss.divergence = "none"
    config.loss.clip = False
    config.loss.aggregation = "token"
