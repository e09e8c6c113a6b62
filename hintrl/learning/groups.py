"""Figures of whole groups: advantages, Affinity and the gate. They never depend on how rows are packed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from hintrl import ladder
from hintrl.learning.packing import Row
from hintrl.records import Group, Outcome
from hintrl.rl import affinity, losses
from hintrl.rl.losses import LossSettings
from hintrl.text.prompts import Prompter


@dataclass
class RowGroup:
    rows: list[Row]
    hinted: bool

    @property
    def has_advantage(self) -> bool:
        return any(row.advantage != 0 for row in self.rows)


def to_rows(group: Group, settings: LossSettings, prompter: Prompter) -> RowGroup:
    """The rollouts that take a loss. A masked cut-off rollout still counts in the others' advantages."""
    size = ladder.next_power_of_two(len(group.rollouts))
    rewards_G, valid_G = np.zeros(size, np.float32), np.zeros(size, bool)
    rewards_G[: len(group.rollouts)] = [rollout.reward for rollout in group.rollouts]
    valid_G[: len(group.rollouts)] = [rollout.judged for rollout in group.rollouts]
    advantages_G = np.asarray(_advantages(settings, rewards_G, valid_G)).tolist()
    rows = [
        Row(
            prompt=prompter.tokens(rollout.trained_under),
            sampled_prompt=prompter.tokens(rollout.sampled_under),
            response=rollout.tokens,
            sampler_log_probs=None if rollout.supplied else np.array(rollout.log_probs, np.float32),
            advantage=advantage,
            off_policy=rollout.off_policy,
        )
        for rollout, advantage in zip(group.rollouts, advantages_G, strict=False)
        if rollout.tokens and rollout.judged and not (settings.mask_cut_off and rollout.outcome is Outcome.CUT_OFF)
    ]
    return RowGroup(rows, group.hinted)


def measure(
    rows: Sequence[Row], settings: LossSettings, max_new_tokens: int, old: Callable[[Row], np.ndarray | None]
) -> dict[str, float]:
    """EUR, UC, Affinity and the gate, from the rows' `log_probs` over the `old` ones."""
    T = ladder.length_rung(max(len(row.response) for row in rows), max_new_tokens)
    G = ladder.next_power_of_two(len(rows))
    log_ratio_GT, mask_GT, advantages_G = np.zeros((G, T), np.float32), np.zeros((G, T), bool), np.zeros(G, np.float32)
    for g, row in enumerate(rows):
        assert row.log_probs is not None
        log_ratio_GT[g, : len(row.response)] = row.log_probs - old(row)  # type: ignore[operator]
        mask_GT[g, : len(row.response)], advantages_G[g] = not row.off_policy, row.advantage
    return {name: float(x) for name, x in _measure(settings, log_ratio_GT, advantages_G, mask_GT).items()}


_advantages = jax.jit(losses.group_advantages, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _measure(settings: LossSettings, *group: jax.Array) -> dict[str, jax.Array]:
    log_ratio_GT, advantages_G, mask_GT = group
    measured = affinity.measure(log_ratio_GT, advantages_G, mask_GT, settings.affinity_epsilon)
    return {**measured._asdict(), "gate": losses.group_gate(settings, *group)}
