"""Turns sections of a config into the frozen settings of the lower layers."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from ml_collections import ConfigDict

from hintrl.interface.loss import LossDeclaration, loss_declaration_of
from hintrl.rl.hooks import AdvantageHook, WithHooks
from hintrl.rl.objective import builtin_loss
from hintrl.rl.settings import LossSettings
from hintrl.rl.tracing import traced
from hintrl.support.plugins import load_function

S = TypeVar("S")
BUILT_IN = LossDeclaration(zero_without_advantage=True, rowwise=True)  # its KL and entropy terms are counted apart


def settings_from(kind: type[S], section: ConfigDict, **given: Any) -> S:
    """Each field of the dataclass `kind` is the section's key of that name, unless it is `given`."""
    names = [field.name for field in dataclasses.fields(kind) if field.name not in given]  # type: ignore[arg-type]
    return kind(**{name: section[name] for name in names}, **given)


def loss_settings(config: ConfigDict) -> LossSettings:
    def users(key: str) -> Callable[..., Any] | None:
        return load_function(config.loss[key], f"loss.{key}") if config.loss[key] else None

    advantage = users("advantage")
    token_loss = users("token_loss")
    gate = users("gate")
    function = users("function")
    declared = loss_declaration_of(function) if function else BUILT_IN
    if token_loss or gate:
        function = WithHooks(function or builtin_loss, token_loss, gate)
    settings = settings_from(
        LossSettings,
        config.loss,
        advantage=AdvantageHook(advantage) if advantage else None,
        function=function,
        options=tuple(sorted(config.loss.options.items())),
        reads=frozenset(),
        data_names=(),
        optional_data_names=(),
        zero_without_advantage=declared.zero_without_advantage and not token_loss,
        rowwise=declared.rowwise and not token_loss,
        one_advantage_a_row=bool(token_loss),
    )
    if not (advantage or function):
        return settings
    rollouts = config.rollout.group_size
    tokens = config.rollout.max_new_tokens
    # Unequal, so that a result along the wrong axis cannot pass.
    return traced(settings, rollouts, tokens + 1 if tokens == rollouts else tokens)
