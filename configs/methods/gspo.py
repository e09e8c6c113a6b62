"""GSPO (arXiv 2507.18071): one ratio for a whole response, clipped tightly."""

from ml_collections import ConfigDict

from hintrl.configs.methods import grpo


def apply(config: ConfigDict) -> None:
    grpo.apply(config)
    config.loss.ratio = "sequence"
    config.loss.clip_low = 3e-4
    config.loss.clip_high = 4e-4
    config.loss.rescore = True  # in bfloat16, the gap between sampler and trainer alone could reach the clip
