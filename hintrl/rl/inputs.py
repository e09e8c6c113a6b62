"""One group, as a loss sees it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from hintrl.rl.affinity import aapo_gate
from hintrl.rl.spec import LossSpec
from hintrl.rl.terms import Scores, Terms

LossResult = tuple[jax.Array, dict[str, Any]]  # a loss for each token, and metrics


class RolloutData(Mapping[str, jax.Array]):
    """What a batch's rollouts carry, by name. A row without holds 0, or the default that `get` is given."""

    def __init__(self, stored: Mapping[str, jax.Array]) -> None:
        self._stored = stored

    def __getitem__(self, name: str) -> jax.Array:
        return jnp.nan_to_num(self._stored[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self._stored:
            return default
        return jnp.where(jnp.isnan(self._stored[name]), 0 if default is None else default, self._stored[name])


@dataclass(frozen=True)
class LossInputs:
    """One group, as a loss sees it. The log-probs, the entropy and the divergence carry a gradient. Padding holds 0."""

    log_probs_GT: jax.Array  # of the weights that are being trained, under the prompt that is trained
    old_log_probs_GT: jax.Array  # what the ratio is taken against
    sampler_log_probs_GT: jax.Array  # under the prompt that was sampled; 0 in a supplied row
    reference_log_probs_GT: jax.Array  # of the initial model
    entropy_GT: jax.Array
    divergence_GT: jax.Array  # from loss.teacher, over the vocabulary; 0 in a row that is not taught
    teacher_log_probs_GT: jax.Array  # likewise
    tokens_GT: jax.Array
    mask_GT: jax.Array  # the tokens that take a loss
    advantages_GT: jax.Array
    gap_weight_GT: jax.Array  # corrects for the gap between sampler and trainer; 1 where that is off
    rewards_G: jax.Array
    hinted_G: jax.Array  # sampled with a hint or a prefix
    supplied_G: jax.Array
    off_policy_G: jax.Array
    taught_G: jax.Array
    supervised_G: jax.Array
    step: jax.Array  # from 1
    data: Mapping[str, jax.Array]  # [G, T] each, from `Rollout.with_data`; 0 in a row without
    settings: LossSpec = field(repr=False)
    # Stand-ins for two pieces of the built-in loss, which `hooks.WithHooks` sets.
    _policy_loss: Callable[["LossInputs"], LossResult] | None = field(default=None, repr=False)
    _affinity: Callable[["LossInputs"], jax.Array] | None = field(default=None, repr=False)

    @property
    def options(self) -> SimpleNamespace:
        return SimpleNamespace(**dict(self.settings.options))

    @property
    def log_ratio_GT(self) -> jax.Array:
        return self.log_probs_GT - self.old_log_probs_GT

    @property
    def ratio_GT(self) -> jax.Array:
        return jnp.exp(self.log_ratio_GT)

    @property
    def advantages_G(self) -> jax.Array:
        """The mean over each rollout's tokens."""
        # Measured from one of them, equal ones give it exactly.
        first_G1 = jnp.take_along_axis(self.advantages_GT, self.mask_GT.argmax(-1, keepdims=True), axis=-1)
        spread_G = jnp.where(self.mask_GT, self.advantages_GT - first_G1, 0).sum(-1)
        return first_G1[:, 0] + spread_G / jnp.maximum(self.mask_GT.sum(-1), 1)

    @property
    def gate(self) -> jax.Array:
        """AAPO's factor on a hinted group's loss, as the config sets it. It is 1 for any other group."""
        if not self.settings.affinity_lambda:
            return jnp.ones(())
        affinity = (self._affinity or _measured_affinity)(self)
        return jnp.where(is_gated(self), affinity**self.settings.affinity_lambda, 1)

    def replace(self, **fields: Any) -> "LossInputs":
        return dataclasses.replace(self, **fields)


def has_advantage(group: LossInputs) -> jax.Array:
    return ((group.advantages_GT != 0) & group.mask_GT).any()


def is_gated(group: LossInputs) -> jax.Array:
    """Without an advantage Affinity is 0 by convention, and would erase the terms that need none, such as the KL."""
    return group.hinted_G.any() & has_advantage(group)


def takes_ratio_GT(group: LossInputs) -> jax.Array:
    return group.mask_GT & ~group.off_policy_G[:, None]


def _measured_affinity(group: LossInputs) -> jax.Array:
    epsilon = group.settings.affinity_epsilon
    return aapo_gate(group.log_ratio_GT, group.advantages_GT, takes_ratio_GT(group), epsilon=epsilon)


def loss_inputs(settings: LossSpec, scores: Scores, terms: Terms) -> LossInputs:
    # Scores are masked before any `exp`: an overflow in padding would make the gradient NaN.
    def masked(x_GT: jax.Array) -> jax.Array:
        return jnp.where(terms.mask_GT, x_GT, 0)

    def where_taught(x_GT: jax.Array | None) -> jax.Array:
        return jnp.where(terms.mask_GT & terms.taught_G[:, None], 0.0 if x_GT is None else x_GT, 0)

    return LossInputs(
        log_probs_GT=masked(scores.log_probs),
        old_log_probs_GT=terms.old_log_probs_GT,
        sampler_log_probs_GT=terms.sampler_log_probs_GT,
        reference_log_probs_GT=terms.reference_log_probs_GT,
        entropy_GT=masked(scores.entropy),
        divergence_GT=where_taught(scores.divergence),
        teacher_log_probs_GT=where_taught(scores.guide_log_probs),
        tokens_GT=terms.tokens_GT,
        mask_GT=terms.mask_GT,
        advantages_GT=terms.advantages_GT,
        gap_weight_GT=terms.gap_weight_GT,
        rewards_G=terms.rewards_G,
        hinted_G=terms.hinted_G,
        supplied_G=terms.supplied_G,
        off_policy_G=terms.off_policy_G,
        taught_G=terms.taught_G,
        supervised_G=terms.supervised_G,
        step=terms.step,
        data=RolloutData(terms.data),
        settings=settings,
    )
