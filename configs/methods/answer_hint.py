"""A control for `hint`: a collapsed group is shown the solution, answer included."""

from ml_collections import ConfigDict

from hintrl.configs.methods import hint, use_function


def apply(config: ConfigDict) -> None:
    hint.apply(config)
    use_function(config, "hintrl.methods.controls:answer_hint")
