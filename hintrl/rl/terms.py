"""The arrays from which a group's loss is made."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class Scores(NamedTuple):
    """What the weights that are being trained say of each token."""

    log_probs: jax.Array
    entropy: jax.Array
    divergence: Any = None  # from the guide. These two exist only in a run that distils
    guide_log_probs: Any = None
    untempered_entropy: Any = None  # only under loss.log_entropy

    def at(self, place: Any) -> "Scores":
        """The same part of each array."""
        return jax.tree.map(lambda column: column[place], self)


class Terms(NamedTuple):
    """A group's rows, padded. A batch adds a leading P to each. A token that takes no loss holds what padding does."""

    mask_GT: Any
    tokens_GT: Any
    advantages_GT: Any
    old_log_probs_GT: Any
    sampler_log_probs_GT: Any
    reference_log_probs_GT: Any
    gap_weight_GT: Any
    fresh_GT: Any  # where the sampler's log-prob should equal the new one, which `policy/sampler_gap` measures
    weight_G: Any
    rewards_G: Any
    hinted_G: Any
    supplied_G: Any
    off_policy_G: Any
    taught_G: Any
    supervised_G: Any
    step: Any
    data: Any  # [G, T] by name; NaN in a row without


def empty_terms(P: int, G: int, T: int, data_names: Sequence[str] = ()) -> Terms:
    """A batch that is all padding."""
    return Terms(
        mask_GT=np.zeros((P, G, T), bool),
        tokens_GT=np.zeros((P, G, T), np.int32),
        advantages_GT=np.zeros((P, G, T), np.float32),
        old_log_probs_GT=np.zeros((P, G, T), np.float32),
        sampler_log_probs_GT=np.zeros((P, G, T), np.float32),
        reference_log_probs_GT=np.zeros((P, G, T), np.float32),
        gap_weight_GT=np.ones((P, G, T), np.float32),
        fresh_GT=np.zeros((P, G, T), bool),
        weight_G=np.zeros((P, G), np.float32),
        rewards_G=np.zeros((P, G), np.float32),
        hinted_G=np.zeros((P, G), bool),
        supplied_G=np.zeros((P, G), bool),
        off_policy_G=np.zeros((P, G), bool),
        taught_G=np.zeros((P, G), bool),
        supervised_G=np.zeros((P, G), bool),
        step=np.zeros(P, np.int32),
        data={name: np.zeros((P, G, T), np.float32) for name in data_names},
    )
