"""QuestA (arXiv 2507.13266): every question comes with the start of its solution."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.questa:questa")
