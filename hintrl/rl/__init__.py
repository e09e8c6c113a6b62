"""The algorithm, as pure functions of arrays. docs/library.md lists them, and all can be jitted and differentiated.

A name ends in its axes: P groups, G rollouts of a group, T tokens of a response. G and T are padded, so use the mask.
"""

from hintrl.rl.advantages import group_advantages, is_collapsed
from hintrl.rl.affinity import Affinity, aapo_gate, measure_affinity
from hintrl.rl.divergences import divergence
from hintrl.rl.inputs import LossInputs
from hintrl.rl.losses import cispo_loss, clipped_loss, kl_estimate, sequence_log_ratio, shaped_loss
from hintrl.rl.objective import builtin_loss

__all__ = [
    "Affinity",
    "LossInputs",
    "aapo_gate",
    "builtin_loss",
    "cispo_loss",
    "clipped_loss",
    "divergence",
    "group_advantages",
    "is_collapsed",
    "kl_estimate",
    "measure_affinity",
    "sequence_log_ratio",
    "shaped_loss",
]
