"""GRPO, and forward KL from the initial weights under the hint where a group collapses."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.hint_distil:hint_distil")
    config.loss.teacher = "initial"
