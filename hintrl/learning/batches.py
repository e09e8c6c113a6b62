"""The host's side of the update: it turns graded groups into batches, and does nothing else."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import jax
import numpy as np

from hintrl.errors import HintRLError
from hintrl.learning.packing import Entry, Packer, Pass, entries_of, lay_out, real_tokens
from hintrl.learning.scoring import Policy, score
from hintrl.learning.update import Batch, TrainState
from hintrl.model.spec import Params
from hintrl.records import Group, Outcome, Prompt, Rollout
from hintrl.rl.losses import row_weights
from hintrl.rl.objective import reward_advantages
from hintrl.rl.settings import LossSettings
from hintrl.rl.terms import Terms, empty_terms
from hintrl.support import ladder
from hintrl.support.tally import Tally

STALE_WEIGHT_CAP = 2.0
Pair = tuple[tuple[int, ...], tuple[int, ...]]  # a prompt and a response
# Where a pass's log-probs go: each row's array in `Terms`, with what is to be scored.
Wanted = list[tuple[np.ndarray, Pair]]


@dataclass(frozen=True)
class Batcher:
    """Its sizes are those of an ordinary batch, so that all have one shape. A larger batch gets a larger one."""

    packer: Packer
    tokens_of: Callable[[Prompt], tuple[int, ...]]
    groups: int
    group_size: int
    max_new_tokens: int

    def batches(
        self,
        state: TrainState,
        groups: Sequence[Group],
        updates: int,
        learning_rate: float,
        tally: Tally,
        step: int = 0,
    ) -> list[Batch]:
        """Splits `groups`, in their order, among `updates` batches. Old log-probs are those of `state`, for all.

        `step`: how many steps `state` has had. A token that earlier weights sampled is stale.
        """
        shares = np.array_split(range(len(groups)), min(updates, len(groups))) if groups else []
        from_policy: Wanted = []
        from_reference: Wanted = []
        batches, teaching = [], state.rule.policy.teaching
        for number, share in enumerate(shares):
            terms, kept = self._terms(state.rule.loss, [groups[index] for index in share])
            terms.step[:] = step + 1
            entries = {}
            for (p, g), rollout in kept.items():
                pair = self.tokens_of(rollout.trained_under), rollout.tokens
                from_policy += self._old_log_probs(state.rule.loss, terms, (p, g), rollout, number == 0, step)
                if steps := rollout.weight_steps:
                    tally.average("policy/staleness", step - fmean(steps), len(steps))
                from_reference.append((terms.reference_log_probs_GT[p, g], pair))
                entries[p, g] = Entry(
                    *pair, int(np.ravel_multi_index((p, g, 0), terms.mask_GT.shape)), self._told(state, rollout)
                )
            passes = self.packer.pack(list(entries.values()))
            previews = self.packer.pack(_needed_early(state.rule.loss, terms, passes))
            follow = teaching.rate_after(step + 1) if teaching and number == len(shares) - 1 else 0.0
            batches.append(
                Batch(terms, tuple(map(lay_out, passes)), tuple(map(lay_out, previews)), learning_rate, follow)
            )
            _count(entries, passes, tally)

        self._score(state.rule.policy, state.weights, from_policy)
        if state.rule.loss.needs_reference:
            self._score(state.rule.policy, state.initial, from_reference)
        return batches

    def _told(self, state: TrainState, rollout: Rollout) -> tuple[int, ...]:
        """The teacher's prompt, if it has one."""
        if rollout.teacher_prompt is None:
            return ()
        if not (teaching := state.rule.policy.teaching):
            raise HintRLError(
                "A rollout is taught under a prompt, but no weights teach. Set loss.teacher, such as to initial."
            )
        if len(prompt := self.tokens_of(rollout.teacher_prompt)) + len(rollout.tokens) > teaching.model.spec.context:
            raise HintRLError(
                "A teacher's prompt and its rollout pass the model's context. Check it with context.fits."
            )
        return prompt

    def _score(self, policy: Policy, params: Params, wanted: Wanted) -> None:
        pairs = list(dict.fromkeys(pair for _, pair in wanted))
        scored = dict(zip(pairs, score(policy, self.packer, params, pairs), strict=True))
        for row, pair in wanted:
            row[: len(pair[1])] = scored[pair]

    def _terms(self, loss: LossSettings, groups: list[Group]) -> tuple[Terms, dict[tuple[int, int], Rollout]]:
        """All but the old log-probs, and the rollouts that need a pass. A group without advantage needs none."""
        rollouts = {(p, g): rollout for p, group in enumerate(groups) for g, rollout in enumerate(group.rollouts)}
        terms = empty_terms(
            ladder.doubled(self.groups, len(groups)),
            ladder.doubled(self.group_size, max(len(group.rollouts) for group in groups)),
            ladder.doubled(self.max_new_tokens, max((len(r.tokens) for r in rollouts.values()), default=0)),
            loss.data_names,
        )
        for at, rollout in rollouts.items():
            terms.rewards_G[at], terms.judged_G[at] = rollout.reward, rollout.judged and not rollout.supervised
            terms.hinted_G[at] = rollout.sampled_under.hinted
        earned_PG = np.asarray(_earned(loss, terms.rewards_G, terms.judged_G))

        # A masked cut-off rollout still counts in the others' advantages, and a skipped one in their weights.
        trained = {
            at: r
            for at, r in rollouts.items()
            if r.tokens and (r.supervised or (r.judged and not (loss.mask_cut_off and r.outcome is Outcome.CUT_OFF)))
        }
        lengths, supervised = np.array([(len(r.tokens), r.supervised) for r in trained.values()], int).reshape(-1, 2).T
        weights = row_weights(lengths * (1 - supervised), loss.aggregation, self.max_new_tokens)
        weights += row_weights(lengths * supervised, "token", self.max_new_tokens)
        with_gradient = {p for (p, g), r in trained.items() if has_gradient(loss, r, earned_PG[p, g])}
        for (at, rollout), weight in zip(trained.items(), weights, strict=True):
            if at[0] in with_gradient:
                _enter(terms, at, rollout, weight)
            if loss.token_loss and len(set(rollout.advantages or ())) > 1:
                raise HintRLError("loss.token_loss takes one advantage a rollout, but the method gave one a token.")
        return terms, {at: rollout for at, rollout in trained.items() if at[0] in with_gradient}

    def _old_log_probs(
        self, loss: LossSettings, terms: Terms, at: tuple[int, int], rollout: Rollout, first: bool, step: int
    ) -> Wanted:
        """In the `first` update, those under the trained prompt cost no pass: they are the new ones."""
        trained, sampled = ((self.tokens_of(x), rollout.tokens) for x in (rollout.trained_under, rollout.sampled_under))
        terms.moved_G[at] = moved = trained != sampled
        if first and not (moved or rollout.supplied or rollout.other_temperature):
            terms.fresh_GT[*at, : len(rollout.tokens)] = np.greater_equal(rollout.weight_steps or step, step)
        source = old_source(loss, rollout, moved, step)
        terms.gap_cap_G[at], terms.old_is_new_G[at] = source.gap_cap, first and source.old == "trained"
        terms.old_log_probs_GT[at] = terms.sampler_log_probs_GT[at] * (not terms.off_policy_G[at])
        wanted: Wanted = [(terms.rescored_log_probs_GT[at], sampled)] if source.gap_cap and moved else []
        if source.old != "sampler" and not terms.old_is_new_G[at]:
            wanted.append((terms.old_log_probs_GT[at], trained if source.old == "trained" else sampled))
        return wanted


def has_gradient(loss: LossSettings, rollout: Rollout, earned: float) -> bool:
    """`earned` is the advantage that its reward gives it."""
    special = rollout.supervised or rollout.teacher_prompt is not None
    return special or not loss.needs_advantage or any(rollout.advantages or [earned])


class OldSource(NamedTuple):
    old: str  # the sampler's own log-probs, or a pass under the "trained" or the "sampled" prompt
    gap_cap: float


def old_source(loss: LossSettings, rollout: Rollout, moved: bool, step: int) -> OldSource:
    """The sampler's log-probs serve wherever they are the right ones.

    A rollout with stale tokens is rescored, and weighted for the gap: that is decoupled PPO (arXiv 2505.24298).
    """
    if rollout.off_policy or rollout.supervised:  # they take no ratio
        return OldSource("sampler", 0)
    if rollout.supplied or rollout.other_temperature:
        return OldSource("trained", 0)
    stale = bool(rollout.weight_steps) and rollout.weight_steps[0] < step
    cap = loss.gap_weight_cap or STALE_WEIGHT_CAP * stale
    if moved and loss.hinted_old_log_probs == "rescored":
        return OldSource("trained", cap)
    return OldSource(("sampled" if moved else "trained") if cap or loss.rescore else "sampler", cap)


def _enter(terms: Terms, at: tuple[int, int], rollout: Rollout, weight: float) -> None:
    live = *at, slice(len(rollout.tokens))  # from the length: the pad id may be the stop id
    terms.mask_GT[live], terms.weight_G[at] = True, weight
    terms.tokens_GT[live] = rollout.tokens
    terms.supplied_G[at], terms.off_policy_G[at] = rollout.supplied, rollout.off_policy or rollout.supervised
    terms.supervised_G[at], terms.taught_G[at] = rollout.supervised, rollout.teacher_prompt is not None
    if rollout.log_probs is not None:
        terms.sampler_log_probs_GT[live] = rollout.log_probs
    if rollout.advantages is not None:
        terms.given_advantages_GT[live], terms.advantages_given_G[at] = rollout.advantages, True
    for name, column_PGT in terms.data.items():
        if name not in rollout.data and rollout.data.keys() - terms.data.keys():
            raise HintRLError(f"The loss reads data[{name!r}], but a rollout has {', '.join(rollout.data)} instead.")
        column_PGT[live] = rollout.data.get(name, 0)


def _needed_early(loss: LossSettings, terms: Terms, passes: Sequence[Pass]) -> list[Entry]:
    """The gate, and a user's loss, depend on a whole group. So its first pass must know the rows of its later ones."""
    first_pass: dict[int, int] = {}
    needed = []
    for number, loads in enumerate(passes):
        for entry in entries_of(loads):
            p, g, _ = map(int, np.unravel_index(entry.cell, terms.mask_GT.shape))
            moves_gate = loss.affinity_lambda and terms.hinted_G[p].any() and not terms.old_is_new_G[p, g]
            if first_pass.setdefault(p, number) < number and (loss.couples_rows or moves_gate):
                needed.append(entry)
    return needed


def _count(entries: dict[tuple[int, int], Entry], passes: Sequence[Pass], tally: Tally) -> None:
    tally.add("groups/trained", len({p for p, _ in entries}))
    tally.add("tokens/trained", sum(len(entry.response) for entry in entries.values()))
    if taught := sum(len(entry.response) for entry in entries.values() if entry.teacher_prompt):
        tally.add("tokens/taught", taught)
    if computed := sum(load.size for loads in passes for load in loads):
        tally.average("update/real_share", real_tokens(list(entries.values())) / computed, computed)


@functools.partial(jax.jit, static_argnums=0)
def _earned(loss: LossSettings, rewards_PG: jax.Array, judged_PG: jax.Array) -> jax.Array:
    return jax.vmap(functools.partial(reward_advantages, loss))(rewards_PG, judged_PG)
