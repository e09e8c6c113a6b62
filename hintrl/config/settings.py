"""Turns sections of a config into the frozen settings of the lower layers."""

import dataclasses
from typing import Any, TypeVar

import jax
from ml_collections import ConfigDict

from hintrl.learning.batches import empty_terms
from hintrl.plugins import load_function
from hintrl.rl.losses import LossSettings
from hintrl.rl.objective import Scores, group_loss

S = TypeVar("S")


def settings_from(kind: type[S], section: ConfigDict, **given: Any) -> S:
    """Each field of the dataclass `kind` is the section's key of that name, unless it is `given`."""
    names = [field.name for field in dataclasses.fields(kind) if field.name not in given]  # type: ignore[arg-type]
    return kind(**{name: section[name] for name in names}, **given)


def loss_settings(config: ConfigDict) -> LossSettings:
    functions = {
        name: load_function(config.loss[name], f"loss.{name}") if config.loss[name] else None
        for name in ("advantage", "token_loss", "gate")
    }
    settings = settings_from(LossSettings, config.loss, **functions)
    if any(functions.values()):  # tracing the loss once finds a hook of the wrong shape before any long work
        terms = jax.tree.map(lambda x: x[0], empty_terms(1, config.rollout.group_size, config.rollout.max_new_tokens))
        jax.eval_shape(lambda *group: group_loss(settings, *group), Scores(*[terms.old_log_probs_GT] * 2), terms)
    return settings
