"""MENTOR (arXiv 2610.13594): a teacher diagnoses the failures inside the step. The loss is GRPO's."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.mentor:mentor")
    config.prompt.hint_position = "before"
