"""Turns sections of a config into the frozen settings of the lower layers."""

import dataclasses
from typing import Any, TypeVar

from ml_collections import ConfigDict

from hintrl.plugins import load_function
from hintrl.rl.losses import LossSettings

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
    return settings_from(LossSettings, config.loss, **functions)
