"""The `eval/*` metrics of a run: hint-free scores on its held-out problems, and the loss of supervised training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from hintrl.grading.grader import warn_of_checker_errors
from hintrl.methods.requests import Grade
from hintrl.methods.sft import reference_of
from hintrl.records import Group, Outcome, Problem, Rollout
from hintrl.rollouts.actor import Actor
from hintrl.rollouts.statistics import CALL_FAILURES, rollouts_of
from hintrl.rollouts.supplied import Supplied
from hintrl.support.estimates import Estimate, average, estimate_reward
from hintrl.support.tally import Tally
from hintrl.training.packing import Packer
from hintrl.training.scoring import score
from hintrl.training.state import TrainState
from hintrl.workdir.metrics import Metrics

FAILURES = Outcome.CUT_OFF, Outcome.NO_ANSWER, Outcome.TIMED_OUT, Outcome.CHECKER_ERROR


def held_out_scores(
    state: TrainState, actor: Actor, sets: Mapping[str, Sequence[Problem]], seed: int, on_chunk: Callable[[], None]
) -> Metrics:
    """The metrics of sampling each set without hints. Supervised rows that nothing can judge are not sampled."""
    actor.sampler.use(state.weights)
    groups = {}
    for name, problems in sets.items():
        judged = [problem for problem in problems if actor.grader.can_judge(problem)]
        if judged:
            groups[name] = actor.attempt(judged, seed, on_chunk=on_chunk)
    actor.sampler.release()
    return evaluation_metrics(groups, by_set=len(sets) > 1)


def evaluation_metrics(sets: Mapping[str, Sequence[Group]], by_set: bool) -> dict[str, float]:
    """The `eval/*` metrics of some graded sets.

    Each set counts once in `eval/*`, whatever its size. With `by_set`, each also has `eval/NAME/*`.
    """
    tally = Tally()
    unscored = set()
    rewards: dict[str, list[Estimate]] = {}
    for name, groups in sets.items():
        rollouts = rollouts_of(groups)
        errors = [rollout.verdict.detail for rollout in rollouts if not rollout.judged]
        if errors:
            warn_of_checker_errors(name, errors, len(rollouts))
        prefixes = ["eval", f"eval/{name}"] if by_set else ["eval"]
        reward = _mean_reward(groups)
        for prefix in prefixes:
            if reward:
                rewards.setdefault(prefix, []).append(reward)
            if len(errors) == len(rollouts):
                unscored.add(f"{prefix}/accuracy")
            tally.add(f"{prefix}/problems", len(groups))
            tally.average(f"{prefix}/accuracy", fmean(rollout.correct for rollout in rollouts))
            tally.average(f"{prefix}/length", fmean(rollout.length for rollout in rollouts))
            for outcome in FAILURES:
                tally.average(f"{prefix}/{outcome}", fmean(rollout.outcome is outcome for rollout in rollouts))
            _evaluate_episodes(prefix, rollouts, tally)
    for prefix, by_its_sets in rewards.items():
        for suffix, value in zip(("", "_low", "_high"), average(by_its_sets), strict=True):
            tally.average(f"{prefix}/reward{suffix}", value)
    return {name: value for name, value in tally.values().items() if name not in unscored}


def _mean_reward(groups: Sequence[Group]) -> Estimate | None:
    """The mean over problems, if a judge or the user's code gave rewards. A response that got none is left out."""
    given = ([rollout.reward for rollout in group.rollouts if rollout.verdict.score is not None] for group in groups)
    by_problem = [fmean(rewards) for rewards in given if rewards]
    return estimate_reward(by_problem) if by_problem else None


def _evaluate_episodes(prefix: str, rollouts: Sequence[Rollout], tally: Tally) -> None:
    episodes = [rollout.episode for rollout in rollouts if rollout.episode]
    if not episodes:
        return
    outcomes = [outcome for episode in episodes for outcome in episode.call_outcomes]
    tally.average(f"{prefix}/turns", fmean(episode.turns for episode in episodes))
    tally.add(f"{prefix}/tool_calls", len(outcomes))
    tally.add(f"{prefix}/tool_failures", sum(outcome in CALL_FAILURES for outcome in outcomes))


def held_out_loss(state: TrainState, packer: Packer, actor: Actor, sets: Mapping[str, Sequence[Problem]]) -> Metrics:
    """The mean -log p of the tokens that `sft` would train on, at temperature 1. Each set counts once."""
    policy = replace(state.rule.policy, temperature=1.0)
    tally = Tally()
    for name, problems in sets.items():
        found = list(filter(None, map(reference_of, problems)))
        fitting = [(reference, ids) for reference in found if (ids := _ids_within_context(actor, reference))]
        tally.add("eval/loss_too_long", len(found) - len(fitting))
        if not fitting:
            continue
        pairs = [(actor.prompter.tokens(reference.prompt), ids.tokens) for reference, ids in fitting]
        log_probs = np.concatenate(score(policy, packer, state.weights, pairs))
        loss = -log_probs[np.concatenate([ids.loss_mask for _, ids in fitting])].mean(dtype=float)
        tally.average("eval/loss", loss)
        if len(sets) > 1:
            tally.average(f"eval/{name}/loss", loss)
    return tally.values()


def _ids_within_context(actor: Actor, reference: Grade) -> Supplied | None:
    """The reference's ids, or None if they do not fit the model's context after its prompt."""
    room = actor.room_for(reference.prompt.problem)
    if room <= 0:
        return None
    ids = actor.ids_of(reference)
    return ids if len(ids.tokens) <= room else None
