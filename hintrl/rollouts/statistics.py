"""Metrics of a step's visits."""

from collections.abc import Iterable, Sequence

from hintrl.messages import CallOutcome
from hintrl.methods.requests import Sample, Write
from hintrl.records import Ending, Group, Outcome, Rollout, chance_of_mixed
from hintrl.rollouts.visit import Fate, Visit
from hintrl.support.tally import Tally

SAMPLED_OUTCOMES = [outcome for outcome in Outcome if outcome is not Outcome.UNGRADED]
CALL_FAILURES = CallOutcome.FAILED, CallOutcome.MALFORMED, CallOutcome.TIMED_OUT


def record_visits(visits: Sequence[Visit], tally: Tally) -> None:
    tally.add("rollouts/unhinted", 0)
    tally.add("rollouts/returned", 0)
    for visit in visits:
        tally.absorb(visit.context.tally)
        sampled = list({id(group): group for group in visit.sampled}.values())  # a skipped hint repeats a group
        _record_groups(visit, sampled, tally)
        _record_hints(visit, sampled, tally)
        _record_rewards(visit, sampled, tally)
        _record_writing(visit, tally)
        for rollout in rollouts_of(sampled):
            _record_rollout(rollout, tally)
            _record_episode(rollout, tally)
        if visit.problem.source:
            _record_source(visit, sampled, tally)


def _record_groups(visit: Visit, sampled: Sequence[Group], tally: Tally) -> None:
    tally.add("groups/problems")
    tally.add("groups/collapsed", visit.collapsed)
    tally.add("groups/rescued", visit.rescued)
    for fate in Fate:
        tally.add(f"collapsed/{fate}", visit.fate is fate)
    if sampled:
        last = sampled[-1]
        tally.average("groups/gradient_chance", chance_of_mixed(last.accuracy, len(last.rollouts)))


def _record_hints(visit: Visit, sampled: Sequence[Group], tally: Tally) -> None:
    guide_prompts = [rollout.guide_prompt for rollout in rollouts_of(visit.groups)]
    was_taught_a_hint = any(prompt and prompt.hinted for prompt in guide_prompts)
    tally.average("hints/share", was_taught_a_hint or any(group.hinted for group in sampled))

    last_label = ""
    for request, reply in visit.exchanges:
        if not (isinstance(request, Sample) and reply.hinted):
            continue
        tally.average("hints/rescue_rate", reply.accuracy > 0)
        if request.label:
            tally.average(f"hints/rescue_rate/{request.label}", reply.accuracy > 0)
            last_label = request.label
    if last_label:
        tally.add(f"hints/used/{last_label}")


def _record_rewards(visit: Visit, sampled: Sequence[Group], tally: Tally) -> None:
    for rollout in rollouts_of(sampled[:1]):
        if rollout.judged and not rollout.sampled_under.hinted:
            tally.average("reward/unhinted", rollout.reward)
            tally.add("rollouts/unhinted")
    for rollout in visit.attempts:
        if rollout.judged:
            tally.average("reward/trained", rollout.reward)
            tally.add("rollouts/returned")


def _record_writing(visit: Visit, tally: Tally) -> None:
    written = [group for request, group in visit.exchanges if isinstance(request, Write)]
    for reply in rollouts_of(written):
        tally.add("writer/replies")
        tally.average("writer/length", reply.length)
        tally.average("writer/entropy", reply.entropy, reply.length)
        tally.average("writer/cut_off", reply.ended_by is Ending.LENGTH)
    for rollout in rollouts_of(visit.groups):
        if rollout.is_written:
            tally.average("writer/reward", rollout.reward)


def _record_rollout(rollout: Rollout, tally: Tally) -> None:
    kind = "hinted" if rollout.sampled_under.hinted else "unhinted"
    tally.average("response/length", rollout.length)
    tally.average("policy/entropy", rollout.entropy, rollout.length)
    tally.average(f"policy/entropy_{kind}", rollout.entropy, rollout.length)
    for name, score in rollout.verdict.scores:
        tally.average(f"rewards/{name}", score)
    for outcome in SAMPLED_OUTCOMES:
        tally.average(f"outcome/{outcome}", rollout.outcome is outcome)


def _record_episode(rollout: Rollout, tally: Tally) -> None:
    episode = rollout.episode
    if not episode:
        return
    tally.average("episode/turns", episode.turns)
    tally.average("episode/out_of_turns", rollout.ended_by is Ending.TURNS)
    if not rollout.sampled_under.hinted:
        tally.average("episode/unhinted_with_call", bool(episode.call_outcomes))
    joints = episode.turns - rollout.sampled_under.start.turns - 1
    if joints > 0:
        tally.average("episode/result_length", (len(rollout.tokens) - rollout.length) / joints, joints)
    tally.add("tools/calls", len(episode.call_outcomes))
    for outcome in CALL_FAILURES:
        tally.add(f"tools/{outcome}", episode.call_outcomes.count(outcome))


def _record_source(visit: Visit, sampled: Sequence[Group], tally: Tally) -> None:
    prefix = f"mix/{visit.problem.source}"
    tally.add(f"{prefix}/problems")
    tally.add(f"{prefix}/collapsed", visit.collapsed)
    tally.add(f"{prefix}/rescued", visit.rescued)
    for rollout in rollouts_of(sampled[:1]):
        if rollout.judged and not rollout.sampled_under.hinted:
            tally.average(f"{prefix}/reward", rollout.reward)
            tally.average(f"{prefix}/length", rollout.length)


def rollouts_of(groups: Iterable[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]
