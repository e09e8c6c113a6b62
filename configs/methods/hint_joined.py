"""Our own: hinted rollouts join half of a collapsed group's failures. The loss is GRPO's, with no AAPO."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.hint_joined:hint_joined")
