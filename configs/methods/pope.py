"""POPE (arXiv 2601.18779): hard problems are trained bare and with a prefix. The ratio is limited to [0, 5]."""

from ml_collections import ConfigDict

from hintrl.configs.methods import use_function


def apply(config: ConfigDict) -> None:
    use_function(config, "hintrl.methods.pope:pope")
    config.loss.clip_low = 1.0
    config.loss.clip_high = 4.0
    config.loss.dual_clip = 5.0
