"""Adapters for `loss.advantage`, `loss.token_loss` and `loss.gate`, which each replace one piece of the loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from hintrl.errors import HintRLError
from hintrl.rl.inputs import LossInputs, LossResult, takes_ratio_GT
from hintrl.support.plugins import users_code

Function = Callable[..., Any]


@dataclass(frozen=True)
class WithHooks:
    """A `loss.function` that calls `function`, with the user's pieces in `builtin_loss` and in `group.gate`."""

    function: Function
    token_loss: Function | None
    gate: Function | None

    def __call__(self, group: LossInputs) -> Any:
        if self.token_loss:
            group = group.replace(_policy_loss=self._policy_loss)
        if self.gate:
            group = group.replace(_affinity=self._affinity)
        return self.function(group)

    def __repr__(self) -> str:
        return _name_of(self.function)

    def _policy_loss(self, group: LossInputs) -> LossResult:
        arrays = group.log_probs_GT, group.old_log_probs_GT, group.advantages_G, group.mask_GT
        loss_GT = _call("token_loss", self.token_loss, *arrays)
        check_token_losses("token_loss", self.token_loss, loss_GT, group)
        return loss_GT, {}

    def _affinity(self, group: LossInputs) -> jax.Array:
        log_ratio_GT = jax.lax.stop_gradient(group.log_ratio_GT)
        affinity = _call("gate", self.gate, log_ratio_GT, group.advantages_G, takes_ratio_GT(group))
        _check_shape("gate", self.gate, affinity, "one number", [(), (1,)])
        return affinity.sum()


def users_advantages(function: Function, rewards_G: jax.Array, judged_G: jax.Array) -> jax.Array:
    """What `loss.advantage` gives. It runs as rows are selected, so that groups without advantage can be skipped."""
    advantages_G = _call("advantage", function, rewards_G, judged_G)
    _check_shape("advantage", function, advantages_G, "one for each rollout", [rewards_G.shape])
    return jnp.where(judged_G, advantages_G, 0)


def check_token_losses(key: str, function: Any, loss_GT: jax.Array, group: LossInputs) -> None:
    G, T = group.mask_GT.shape
    _check_shape(key, function, loss_GT, "a loss for each token", [(G, T), (G, 1)])


def _call(key: str, function: Any, *arrays: jax.Array) -> jax.Array:
    with users_code(f"loss.{key}"):
        return jnp.asarray(function(*arrays))


def _check_shape(key: str, function: Any, result: jax.Array, wanted: str, shapes: list[tuple[int, ...]]) -> None:
    """Raises unless a result has one of those shapes. Any other would be broadcast, and train wrongly in silence."""
    if result.shape in shapes:
        return
    found = f"the shape {list(result.shape)}" if result.shape else "one scalar"
    raise HintRLError(
        f"loss.{key} ({_name_of(function)}) returned {found}. It must return {wanted}, of shape {list(shapes[0])}."
    )


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", repr(function))
