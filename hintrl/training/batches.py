"""The host's side of the update. It makes batches of graded groups in three stages: select, score and pack."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from hintrl.errors import HintRLError
from hintrl.records import Group, Passage, Prompt
from hintrl.rl.objective import reward_advantages
from hintrl.rl.spec import LossSpec
from hintrl.rl.terms import Terms, empty_terms
from hintrl.support import buckets
from hintrl.support.tally import Mean, Tally
from hintrl.training import rows as row_stages
from hintrl.training import scoring
from hintrl.training.packing import Packer, Pass, lay_out, passages_of, real_tokens
from hintrl.training.policy import Policy
from hintrl.training.rows import Row, Scored, Scorer
from hintrl.training.state import Rule, TrainState
from hintrl.training.update import Batch

# (the loss, rewards [P, G], which of them count) -> advantages [P, G]
Advantages = Callable[[LossSpec, np.ndarray, np.ndarray], np.ndarray]


class Shape(NamedTuple):
    """The shape of a batch's padded arrays."""

    groups: int
    rollouts: int
    tokens: int

    def first_cell(self, row: Row) -> int:
        """Where the row starts in a flattened array."""
        return (row.group * self.rollouts + row.place) * self.tokens

    def group_at(self, cell: int) -> int:
        return cell // (self.rollouts * self.tokens)


class Packing(NamedTuple):
    """One update's work, before any of it is laid out in arrays. `hintrl plan` counts these."""

    groups: Sequence[Group]
    rows: list[Row]
    shape: Shape
    passes: list[Pass]
    previews: list[Pass]  # rows of later passes that the loss of an earlier one depends on

    @property
    def passages(self) -> list[Passage]:
        return [passage for bins in self.passes for passage in passages_of(bins)]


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
        """The batches that `prepare` makes, without their rows."""
        return [batch for batch, _ in self.prepare(state, groups, updates, learning_rate, tally, step)]

    def prepare(
        self, state: TrainState, groups: Sequence[Group], updates: int, learning_rate: float, tally: Tally, step: int
    ) -> list[tuple[Batch, list[Row]]]:
        """The groups, in their order, as `updates` batches, each with its rows. All have `state`'s old log-probs.

        `step` is how many steps `state` has had. A token that earlier weights sampled is stale.
        """
        rule = state.rule
        policy = functools.partial(scoring.score_rows, rule.policy, self.packer, state.weights, bool(rule.replayed))
        initial = functools.partial(scoring.score_rows, rule.policy, self.packer, state.initial, False)
        packings = self.packings(rule, groups, updates, step, _earned_advantages, policy, initial, tally)

        batches = []
        for packing in packings:
            is_first = packing is packings[0]
            is_last = packing is packings[-1]
            guide = rule.policy.guide
            batch = Batch(
                groups=terms_of(rule.loss, packing, step, is_first),
                passes=tuple(lay_out(bins, rule.replayed) for bins in packing.passes),
                previews=tuple(lay_out(bins, rule.replayed) for bins in packing.previews),
                learning_rate=learning_rate,
                guide_rate=guide.rate_after(step + 1) if guide and is_last else 0.0,
            )
            batches.append((batch, packing.rows))
            _count(packing, step, tally)
        return batches

    def packings(
        self,
        rule: Rule,
        groups: Sequence[Group],
        updates: int,
        step: int,
        advantages: Advantages,
        policy: Scorer,
        initial: Scorer,
        tally: Tally,
    ) -> list[Packing]:
        """The three stages, with their FLOPs counted. They need the devices only for `advantages` and the scorers."""

        def counted(scorer: Scorer, passages: Sequence[Passage]) -> Sequence[Scored]:
            tally.add("flops/scoring", rule.policy.model.spec.forward_flops(real_tokens(passages)))
            return scorer(passages)

        shares = _split(groups, updates)
        rows = [self._select(rule, share, advantages) for share in shares]
        by_policy, by_initial = (functools.partial(counted, scorer) for scorer in (policy, initial))
        # All batches are scored together, since that leaves less padding.
        row_stages.score(
            rule.loss, [row for some in rows for row in some], step, by_policy, by_initial, bool(rule.replayed)
        )
        packings = [self._pack(rule.loss, share, some) for share, some in zip(shares, rows, strict=True)]
        for packing in packings:
            _count_update_flops(rule.policy, packing.passages, tally)
        return packings

    def _shape_of(self, groups: Sequence[Group]) -> Shape:
        most_rollouts = max(len(group.rollouts) for group in groups)
        longest = max((len(rollout.tokens) for group in groups for rollout in group.rollouts), default=0)
        return Shape(
            groups=buckets.doubled(self.groups, len(groups)),
            rollouts=buckets.doubled(self.group_size, most_rollouts),
            tokens=buckets.doubled(self.max_new_tokens, longest),
        )

    def _select(self, rule: Rule, groups: Sequence[Group], advantages: Advantages) -> list[Row]:
        shape = self._shape_of(groups)
        rewards_PG = np.zeros((shape.groups, shape.rollouts), np.float32)
        counts_PG = np.zeros((shape.groups, shape.rollouts), bool)
        for number, group in enumerate(groups):
            for place, rollout in enumerate(group.rollouts):
                rewards_PG[number, place] = rollout.reward
                counts_PG[number, place] = rollout.judged and not rollout.supervised
        earned_PG = np.asarray(advantages(rule.loss, rewards_PG, counts_PG))
        selected = row_stages.select(rule.loss, groups, earned_PG, self.tokens_of, self.max_new_tokens)
        for row in selected:
            if row.guide_prompt:
                _check_guide(rule, row)
        return selected

    def _pack(self, loss: LossSpec, groups: Sequence[Group], rows: list[Row]) -> Packing:
        shape = self._shape_of(groups)
        passages = [
            Passage(row.prompt, row.tokens, shape.first_cell(row), row.guide_prompt, row.rollout.temperature)
            for row in rows
        ]
        passages = [passage.with_routes(row.routes) for passage, row in zip(passages, rows, strict=True)]
        passes = self.packer.pack(passages)
        previews = self.packer.pack(_needed_early(loss, groups, shape, passes))
        return Packing(groups, rows, shape, passes, previews)


def terms_of(loss: LossSpec, packing: Packing, step: int, is_first: bool) -> Terms:
    """The rows as padded arrays. Only a step's first update meets the weights that sampled them."""
    carried = {name for row in packing.rows for name in row.rollout.data}
    terms = empty_terms(*packing.shape, sorted({*loss.data_names, *carried}) if loss.function else ())
    terms.step[:] = step + 1
    for number, group in enumerate(packing.groups):
        for place, rollout in enumerate(group.rollouts):
            terms.rewards_G[number, place] = rollout.reward
            terms.hinted_G[number, place] = rollout.sampled_under.hinted

    for row in packing.rows:
        rollout = row.rollout
        at = row.group, row.place
        terms.weight_G[at] = row.weight
        terms.supplied_G[at] = rollout.supplied
        terms.off_policy_G[at] = not rollout.takes_ratio
        terms.supervised_G[at] = rollout.supervised
        terms.taught_G[at] = bool(row.guide_prompt)

        _enter(terms.mask_GT, row, True)
        _enter(terms.tokens_GT, row, row.tokens)
        _enter(terms.advantages_GT, row, row.advantages)
        _enter(terms.old_log_probs_GT, row, row.old_log_probs)
        _enter(terms.sampler_log_probs_GT, row, row.sampler_log_probs)
        _enter(terms.reference_log_probs_GT, row, row.reference_log_probs)
        _enter(terms.gap_weight_GT, row, row.gap_weights)
        _enter(terms.fresh_GT, row, is_first and _is_fresh(row, step))
        for name, column_PGT in terms.data.items():
            _enter(column_PGT, row, _data_of(row, name, loss))
    return terms


def _enter(column_PGT: np.ndarray, row: Row, values: np.ndarray | bool) -> None:
    """Writes the values of the tokens that take a loss."""
    np.copyto(column_PGT[row.group, row.place, : len(row.tokens)], values, where=row.loss_mask)


def _is_fresh(row: Row, step: int) -> np.ndarray | bool:
    """Whether the weights of this step sampled each token, just as the update scores it."""
    rollout = row.rollout
    if row.changes_prompt or rollout.supplied or rollout.other_temperature:
        return False
    return np.array(rollout.weight_steps) >= step if rollout.is_stale_at(step) else True


def _data_of(row: Row, name: str, loss: LossSpec) -> np.ndarray:
    data = row.rollout.data
    unread = data.keys() - {*loss.data_names, *loss.optional_data_names}
    if name in loss.data_names and name not in data and unread:
        raise HintRLError(f"The loss reads data[{name!r}], but a rollout has {', '.join(data)} instead.")
    return np.array(data.get(name, np.nan), np.float32)


def _split(groups: Sequence[Group], updates: int) -> list[list[Group]]:
    """Equal shares, none of them empty."""
    if not groups:
        return []
    shares = np.array_split(range(len(groups)), min(updates, len(groups)))
    return [[groups[number] for number in share] for share in shares]


def _check_guide(rule: Rule, row: Row) -> None:
    guide = rule.policy.guide
    if not guide:
        raise HintRLError(
            "A rollout is taught under a prompt, but no weights teach. Set loss.teacher, such as to initial."
        )
    if len(row.guide_prompt) + len(row.tokens) > guide.model.spec.context:
        raise HintRLError("A teacher's prompt and its rollout pass the model's context. Check it with context.fits.")


def _needed_early(loss: LossSpec, groups: Sequence[Group], shape: Shape, passes: Sequence[Pass]) -> list[Passage]:
    """The rows that lie in a later pass than their group's first, where the loss depends on the whole group."""
    is_coupled = [loss.couples_rows or (loss.affinity_lambda and group.hinted) for group in groups]
    first_pass: dict[int, int] = {}
    needed = []
    for number, bins in enumerate(passes):
        for passage in passages_of(bins):
            group = shape.group_at(passage.cell)
            first_pass.setdefault(group, number)
            if is_coupled[group] and first_pass[group] < number:
                needed.append(passage)
    return needed


def _count(packing: Packing, step: int, tally: Tally) -> None:
    tally.add("groups/trained", len({row.group for row in packing.rows}))
    tally.add("tokens/trained", sum(row.rollout.length for row in packing.rows))
    for row in packing.rows:
        rollout = row.rollout
        if row.guide_prompt:
            tally.add("tokens/taught", rollout.length)
        steps = rollout.where_trained(rollout.weight_steps)
        tally.pool("policy/staleness", Mean(step * len(steps) - sum(steps), len(steps)))

    computed = sum(shard_bin.size for bins in packing.passes for shard_bin in bins)
    tally.pool("update/real_share", Mean(real_tokens(packing.passages), computed))


def _count_update_flops(policy: Policy, passages: Sequence[Passage], tally: Tally) -> None:
    """Counts an update, and the guide's pass. Padding and recomputation depend on the devices, and are left out."""
    matmuls = 2 if policy.model.lora else 3  # forward, and the gradients of the inputs and of the weights
    tally.add("flops/update", matmuls * policy.model.spec.forward_flops(real_tokens(passages)))
    if policy.guide:
        taught = [passage._replace(prompt=passage.guide_prompt) for passage in passages if passage.guide_prompt]
        tally.add("flops/scoring", policy.guide.model.spec.forward_flops(real_tokens(taught)))


@functools.partial(jax.jit, static_argnums=0)
def _earned_advantages(loss: LossSpec, rewards_PG: jax.Array, counts_PG: jax.Array) -> jax.Array:
    return jax.vmap(functools.partial(reward_advantages, loss))(rewards_PG, counts_PG)
