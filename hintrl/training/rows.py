"""The record between the sampler and the update, and the two stages that make it: `select` and `score`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hintrl.errors import HintRLError
from hintrl.records import Group, Outcome, Passage, Prompt, Rollout
from hintrl.rl.losses import row_weights
from hintrl.rl.spec import LossSpec
from hintrl.rl.terms import Scores

STALE_WEIGHT_CAP = 2.0
Ids = tuple[int, ...]


class Scored(NamedTuple):
    log_probs: np.ndarray  # of a response's tokens
    routes: np.ndarray | None = None  # of the pass that gave them, for its prompt too


Scorer = Callable[[Sequence[Passage]], Sequence[Scored]]


@dataclass(eq=False)
class Row:
    """A rollout that is to be trained on. Its arrays have an entry for each token of the response."""

    rollout: Rollout
    group: int  # its number in the batch
    place: int  # in that group
    prompt: Ids  # that it is trained under
    sampled_prompt: Ids
    guide_prompt: Ids  # empty unless it is taught
    tokens: np.ndarray
    loss_mask: np.ndarray  # the other tokens are only context
    advantages: np.ndarray
    weight: float  # of the sum of its tokens' losses, in the batch's loss
    # `score` fills these in, so a row means the same whenever it is used, and however often.
    sampler_log_probs: np.ndarray = field(init=False)  # 0 in supplied text
    old_log_probs: np.ndarray = field(init=False)  # the importance ratio's base; 0 in a row that takes no ratio
    reference_log_probs: np.ndarray = field(init=False)  # 0 unless the loss reads them
    gap_weights: np.ndarray = field(init=False)
    # The routes that gave its old log-probs, if those are under the prompt that it is trained under.
    routes: np.ndarray | None = None
    scores: Scores | None = None  # of its tokens in its update, if a transcript needs them

    @property
    def sampled_routes(self) -> np.ndarray | None:
        """The sampler's routes, unless a method has made another text of the rollout."""
        routes = self.rollout.routes
        return routes if routes is not None and len(routes) == len(self.sampled_prompt) + len(self.tokens) - 1 else None

    @property
    def changes_prompt(self) -> bool:
        """Whether it is trained under another prompt than it was sampled under, as when its hint is removed."""
        return self.prompt != self.sampled_prompt


TrainedRows = Mapping[int, Row]  # of a step, by the id() of the rollout that the method returned


def select(
    loss: LossSpec,
    groups: Sequence[Group],
    earned_PG: np.ndarray,
    tokens_of: Callable[[Prompt], Ids],
    max_new_tokens: int,
) -> list[Row]:
    """The rollouts of one batch that need a pass. `earned_PG` are the advantages that their rewards give them.

    A group without a gradient is left out, but still counts in the others' weights.
    """
    places = [
        (number, place)
        for number, group in enumerate(groups)
        for place, rollout in enumerate(group.rollouts)
        if _takes_loss(loss, rollout)
    ]
    rollouts = [groups[number].rollouts[place] for number, place in places]
    weights = _weights(loss, rollouts, max_new_tokens)
    with_gradient = {
        number
        for (number, place), rollout in zip(places, rollouts, strict=True)
        if _has_gradient(loss, rollout, earned_PG[number, place])
    }

    selected = []
    for (number, place), rollout, weight in zip(places, rollouts, weights, strict=True):
        if number not in with_gradient:
            continue
        length = len(rollout.tokens)
        selected.append(
            Row(
                rollout=rollout,
                group=number,
                place=place,
                prompt=tokens_of(rollout.as_read(rollout.trained_under)),
                sampled_prompt=tokens_of(rollout.as_read(rollout.sampled_under)),
                guide_prompt=tokens_of(rollout.as_read(rollout.guide_prompt)) if rollout.guide_prompt else (),
                tokens=np.fromiter(rollout.tokens, np.int32, length),
                loss_mask=np.array(rollout.loss_mask, bool) if rollout.loss_mask else np.ones(length, bool),
                advantages=_advantages(loss, rollout, earned_PG[number, place]),
                weight=weight,
            )
        )
    return selected


def _takes_loss(loss: LossSpec, rollout: Rollout) -> bool:
    if not rollout.length:
        return False
    if rollout.supervised:
        return True
    is_masked = loss.mask_cut_off and rollout.outcome is Outcome.CUT_OFF  # its reward still counts for the others
    return rollout.judged and not is_masked


def _weights(loss: LossSpec, rollouts: Sequence[Rollout], max_new_tokens: int) -> np.ndarray:
    """Supervised rows are averaged apart from the others, and always by token."""
    lengths = np.array([rollout.length for rollout in rollouts], int)
    supervised = np.array([rollout.supervised for rollout in rollouts], bool)
    of_rewarded = row_weights(np.where(supervised, 0, lengths), loss.aggregation, max_new_tokens)
    of_supervised = row_weights(np.where(supervised, lengths, 0), "token", max_new_tokens)
    return of_rewarded + of_supervised


def _has_gradient(loss: LossSpec, rollout: Rollout, earned: float) -> bool:
    if rollout.supervised or rollout.guide_prompt or not loss.needs_advantage:
        return True
    if rollout.advantages is None:
        return earned != 0
    return any(rollout.where_trained(rollout.advantages))


def _advantages(loss: LossSpec, rollout: Rollout, earned: float) -> np.ndarray:
    if rollout.advantages is None:
        return np.full(len(rollout.tokens), earned, np.float32)
    if loss.one_advantage_a_row and len(set(rollout.where_trained(rollout.advantages))) > 1:
        raise HintRLError("loss.token_loss takes one advantage a rollout, but the method gave one a token.")
    return np.array(rollout.advantages, np.float32)


def score(loss: LossSpec, rows: Sequence[Row], step: int, policy: Scorer, initial: Scorer, replays: bool) -> None:
    """Fills in the rows' log-probs, from `policy`, whose weights have had `step` steps, and the `initial` model.

    If the update `replays` routes, a row gets those of the pass that gave its old log-probs, so that its ratio starts
    at 1. Routes from under another prompt belong to other hidden states, so without its own a row is routed afresh.
    """
    plans = [(row, *_rescoring(loss, row, step, replays)) for row in rows]
    wanted = [(old_under, row) for row, old_under, _ in plans if old_under]
    wanted += [(row.sampled_prompt, row) for row, _, gap_cap in plans if gap_cap]
    by_policy = _scored(policy, wanted)
    by_initial = _scored(initial, [(row.prompt, row) for row in rows if loss.needs_reference])

    for row, old_under, gap_cap in plans:
        rollout = row.rollout
        zeros = np.zeros(len(row.tokens), np.float32)
        sampler = zeros if rollout.log_probs is None else np.fromiter(rollout.log_probs, np.float32, len(zeros))
        row.sampler_log_probs = sampler
        row.old_log_probs = sampler if rollout.takes_ratio else zeros
        routes = row.sampled_routes
        if old_under:
            row.old_log_probs, routes = by_policy[old_under, row]
        if replays and rollout.takes_ratio and (old_under or row.sampled_prompt) == row.prompt:
            row.routes = routes
        row.gap_weights = zeros + 1
        if gap_cap:
            log_gap = np.where(row.loss_mask, by_policy[row.sampled_prompt, row].log_probs - sampler, 0)
            row.gap_weights = np.exp(np.minimum(log_gap, np.log(gap_cap)))
        row.reference_log_probs = by_initial.get((row.prompt, row), Scored(zeros)).log_probs


def _rescoring(loss: LossSpec, row: Row, step: int, replays: bool) -> tuple[Ids, float]:
    """The prompt to score old log-probs under, and the cap of the importance weight between sampler and trainer.

    The prompt is empty where the sampler's log-probs are the right ones, and the cap is 0 where there is no weight.
    A rollout with stale tokens is rescored, and weighted for the gap: that is decoupled PPO (arXiv 2505.24298).
    """
    rollout = row.rollout
    if not rollout.takes_ratio:
        return (), 0.0
    if rollout.supplied or rollout.other_temperature:
        return row.prompt, 0.0
    gap_cap = loss.gap_weight_cap or (STALE_WEIGHT_CAP if rollout.is_stale_at(step) else 0.0)
    if row.changes_prompt and loss.hinted_old_log_probs == "rescored":
        return row.prompt, gap_cap
    lacks_routes = replays and not row.changes_prompt and row.sampled_routes is None
    if gap_cap or loss.rescore or lacks_routes:
        return row.sampled_prompt, gap_cap
    return (), 0.0


def _scored(scorer: Scorer, wanted: Sequence[tuple[Ids, Row]]) -> dict[tuple[Ids, Row], Scored]:
    """Log-probs for each (prompt, row). Rows with equal tokens are scored once."""

    def key_of(prompt: Ids, row: Row) -> tuple[object, ...]:
        return prompt, row.tokens.tobytes(), row.rollout.temperature

    passages = {
        key_of(prompt, row): Passage(prompt, row.tokens, temperature=row.rollout.temperature) for prompt, row in wanted
    }
    found = dict(zip(passages, scorer(list(passages.values())), strict=True))
    return {(prompt, row): found[key_of(prompt, row)] for prompt, row in wanted}
