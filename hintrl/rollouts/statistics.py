"""Metrics of a step's visits."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from hintrl.grading.grader import warn_of_checker_errors
from hintrl.interface.method import Sample
from hintrl.interface.visit import Visit
from hintrl.records import Group, Outcome, Rollout
from hintrl.support.tally import Tally

FAILURES = Outcome.CUT_OFF, Outcome.NO_ANSWER, Outcome.TIMED_OUT, Outcome.CHECKER_ERROR


def record_visits(visits: Sequence[Visit], tally: Tally) -> None:
    tally.add("rollouts/unhinted", 0)
    tally.add("rollouts/returned", 0)
    for visit in visits:
        tally.absorb(visit.context.tally)
        sampled = list({id(group): group for group in visit.sampled}.values())  # a skipped hint repeats a group
        _record_groups(visit, sampled, tally)
        _record_hints(visit, sampled, tally)
        _record_rewards(visit, sampled, tally)
        for rollout in _rollouts_of(sampled):
            _record_rollout(rollout, tally)


def _record_groups(visit: Visit, sampled: Sequence[Group], tally: Tally) -> None:
    tally.add("groups/problems")
    tally.add("groups/collapsed", visit.collapsed)
    tally.add("groups/rescued", visit.rescued)
    if sampled:
        p = sampled[-1].accuracy
        G = len(sampled[-1].rollouts)
        tally.average("groups/gradient_chance", 1 - p**G - (1 - p) ** G)


def _record_hints(visit: Visit, sampled: Sequence[Group], tally: Tally) -> None:
    guide_prompts = [rollout.guide_prompt for rollout in _rollouts_of(visit.groups)]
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
    for rollout in _rollouts_of(sampled[:1]):
        if rollout.judged and not rollout.sampled_under.hinted:
            tally.average("reward/unhinted", rollout.reward)
            tally.add("rollouts/unhinted")
    for rollout in _rollouts_of(visit.groups):
        if rollout.judged:
            tally.average("reward/trained", rollout.reward)
            tally.add("rollouts/returned")


def _record_rollout(rollout: Rollout, tally: Tally) -> None:
    kind = "hinted" if rollout.sampled_under.hinted else "unhinted"
    tally.average("response/length", rollout.length)
    tally.average("policy/entropy", rollout.entropy, rollout.length)
    tally.average(f"policy/entropy_{kind}", rollout.entropy, rollout.length)
    for name, score in rollout.verdict.scores:
        tally.average(f"rewards/{name}", score)
    for outcome in Outcome:
        tally.average(f"outcome/{outcome}", rollout.outcome is outcome)


def evaluation_metrics(sets: Mapping[str, Sequence[Group]]) -> dict[str, float]:
    """Each set counts once in `eval/*`, whatever its size. Where there are several, each also has `eval/NAME/*`."""
    tally = Tally()
    unscored = set()
    for name, groups in sets.items():
        rollouts = _rollouts_of(groups)
        errors = [rollout.verdict.detail for rollout in rollouts if not rollout.judged]
        if errors:
            warn_of_checker_errors(name, errors, len(rollouts))
        prefixes = ["eval", f"eval/{name}"] if len(sets) > 1 else ["eval"]
        for prefix in prefixes:
            if len(errors) == len(rollouts):
                unscored.add(f"{prefix}/accuracy")
            tally.add(f"{prefix}/problems", len(groups))
            tally.average(f"{prefix}/accuracy", fmean(rollout.correct for rollout in rollouts))
            tally.average(f"{prefix}/length", fmean(rollout.length for rollout in rollouts))
            for outcome in FAILURES:
                tally.average(f"{prefix}/{outcome}", fmean(rollout.outcome is outcome for rollout in rollouts))
    return {name: value for name, value in tally.values().items() if name not in unscored}


def _rollouts_of(groups: Iterable[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]
