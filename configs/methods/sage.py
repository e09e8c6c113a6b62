"""SAGE (arXiv 2602.03143): on collapse, climb a ladder of hints that the policy writes."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.sage:sage")
    config.loss.clip_high = 0.28
    config.loss.aggregation = "token"
