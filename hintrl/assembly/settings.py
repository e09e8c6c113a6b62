"""Turns sections of a config into the frozen settings of the lower layers."""

import dataclasses
from typing import Any, TypeVar

from ml_collections import ConfigDict

from hintrl.interface.loss import loss_declaration_of
from hintrl.rl.settings import LossSettings
from hintrl.rl.tracing import traced
from hintrl.support.plugins import load_function

S = TypeVar("S")


def settings_from(kind: type[S], section: ConfigDict, **given: Any) -> S:
    """Each field of the dataclass `kind` is the section's key of that name, unless it is `given`."""
    names = [field.name for field in dataclasses.fields(kind) if field.name not in given]  # type: ignore[arg-type]
    return kind(**{name: section[name] for name in names}, **given)


def loss_settings(config: ConfigDict) -> LossSettings:
    functions = {
        name: load_function(config.loss[name], f"loss.{name}") if config.loss[name] else None
        for name in ("advantage", "token_loss", "gate", "function")
    }
    declared = loss_declaration_of(functions["function"])
    own = {
        "options": tuple(sorted(config.loss.options.items())),
        "zero_without_advantage": declared.zero_without_advantage,
        "rowwise": declared.rowwise,
    }
    settings = settings_from(LossSettings, config.loss, **functions, **own, reads=frozenset(), data_names=())
    # Unequal, so that a result along the wrong axis cannot pass.
    rollouts, tokens = config.rollout.group_size, config.rollout.max_new_tokens
    return traced(settings, rollouts, tokens + (tokens == rollouts)) if any(functions.values()) else settings
