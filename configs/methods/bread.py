"""BREAD (arXiv 2506.17211): on collapse, search for a prefix of the solution that gives a mixed group."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.bread:bread")
