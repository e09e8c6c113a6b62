"""SAGE-light (arXiv 2602.03143): one round, at the level that each problem remembers."""

from ml_collections import ConfigDict

from hintrl.configs.methods import sage, use_function


def apply(config: ConfigDict) -> None:
    sage.apply(config)
    use_function(config, "hintrl.methods.sage:sage_light")
