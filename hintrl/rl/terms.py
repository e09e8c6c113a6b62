"""The arrays from which a group's loss is made."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_FLAGS: tuple[str, ...] = (
    *(
        "mask",
        "fresh",
        "judged",
        "advantages_given",
        "old_is_new",
        "moved",
        "supplied",
        "off_policy",
    ),
    *("hinted", "taught", "supervised"),
)
_DTYPES = {**dict.fromkeys(_FLAGS, bool), "tokens": np.int32, "step": np.int32}


class Scores(NamedTuple):
    """What the weights that are being trained say of each token."""

    log_probs: jax.Array
    entropy: jax.Array
    divergence: Any = None  # these two only in a run with a teacher
    teacher_log_probs: Any = None
    untempered_entropy: Any = None  # only under loss.log_entropy


class Terms(NamedTuple):
    """What is known of a group before its update. A batch adds a leading P to each."""

    mask_GT: Any
    tokens_GT: Any
    old_log_probs_GT: Any
    sampler_log_probs_GT: Any
    rescored_log_probs_GT: Any  # the trainer's, under the prompt that the row was sampled under
    reference_log_probs_GT: Any
    given_advantages_GT: Any
    fresh_GT: Any  # sampled by these very weights, under the prompt that it is trained under
    rewards_G: Any
    judged_G: Any
    weight_G: Any
    advantages_given_G: Any  # by the method, in place of those from the rewards
    old_is_new_G: Any  # the weights have not moved since sampling ended, so no pass was spent on old log-probs
    gap_cap_G: Any  # of the weight for the gap between sampler and trainer; 0 is no such weight
    moved_G: Any  # trained under another prompt than it was sampled under
    supplied_G: Any
    off_policy_G: Any
    hinted_G: Any
    taught_G: Any
    supervised_G: Any
    step: Any
    data: Any  # [G, T] by name


def empty_terms(groups: int, rollouts: int, tokens: int, data_names: Sequence[str] = ()) -> Terms:
    def empty(field: str) -> np.ndarray:
        name, _, axes = field.rpartition("_") if "_" in field else (field, "", "")
        return np.zeros((groups, rollouts, tokens)[: 1 + len(axes)], _DTYPES.get(name, np.float32))

    fields: dict[str, Any] = {field: empty(field) for field in Terms._fields}
    return Terms(**{**fields, "data": {name: empty("data_GT") for name in data_names}})
