"""HINT with a true importance ratio: the gate responds to how far the hint moved the policy."""

from ml_collections import ConfigDict

from hintrl.configs.methods import hint


def apply(config: ConfigDict) -> None:
    hint.apply(config)
    config.loss.hinted_old_log_probs = "sampler"
