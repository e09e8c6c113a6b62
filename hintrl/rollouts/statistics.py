"""Metrics of a step's episodes."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from hintrl.grading.grader import warn_of_checker_errors
from hintrl.interface.episode import Episode
from hintrl.interface.method import Sample
from hintrl.records import Group, Outcome
from hintrl.support.tally import Tally


def record_episodes(episodes: Sequence[Episode], tally: Tally) -> None:
    for name in ("rollouts/unhinted", "rollouts/returned"):
        tally.add(name, 0)
    for episode in episodes:
        tally.absorb(episode.context.tally)
        tally.add("groups/problems")
        tally.add("groups/collapsed", episode.collapsed)
        tally.add("groups/rescued", episode.rescued)
        sampled = list({id(group): group for group in episode.sampled}.values())  # a skipped hint repeats a group
        told = any(r.teacher_prompt and r.teacher_prompt.hinted for group in episode.groups for r in group.rollouts)
        tally.average("hints/share", told or any(group.hinted for group in sampled))

        for request, reply in episode.exchanges:
            if isinstance(request, Sample) and reply.hinted:
                for name in filter(None, {"hints/rescue_rate", request.label and f"hints/rescue_rate/{request.label}"}):
                    tally.average(name, reply.accuracy > 0)

        if sampled:
            p, G = sampled[-1].accuracy, len(sampled[-1].rollouts)
            tally.average("groups/gradient_chance", 1 - p**G - (1 - p) ** G)
        if labels := [x.label for x, reply in episode.exchanges if isinstance(x, Sample) and reply.hinted and x.label]:
            tally.add(f"hints/used/{labels[-1]}")

        for rollout in sampled[0].rollouts if sampled else ():
            if rollout.judged and not rollout.sampled_under.hinted:
                tally.average("reward/unhinted", rollout.reward)
                tally.add("rollouts/unhinted")
        for rollout in (rollout for group in episode.groups for rollout in group.rollouts if rollout.judged):
            tally.average("reward/trained", rollout.reward)
            tally.add("rollouts/returned")

        for rollout in (rollout for group in sampled for rollout in group.rollouts):
            length = len(rollout.tokens)
            tally.average("response/length", length)
            tally.average("policy/entropy", rollout.entropy, length)
            kind = "hinted" if rollout.sampled_under.hinted else "unhinted"
            tally.average(f"policy/entropy_{kind}", rollout.entropy, length)
            for outcome in Outcome:
                tally.average(f"outcome/{outcome}", rollout.outcome is outcome)


def evaluation_metrics(sets: Mapping[str, Sequence[Group]]) -> dict[str, float]:
    """Each set counts once in `eval/*`, whatever its size. Where there are several, each also has `eval/NAME/*`."""
    tally, unscored = Tally(), []
    for name, groups in sets.items():
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        prefixes = ["eval", f"eval/{name}"] if len(sets) > 1 else ["eval"]
        if failed := [rollout.verdict.detail for rollout in rollouts if not rollout.judged]:
            warn_of_checker_errors(name, failed, len(rollouts))
            unscored += [f"{prefix}/accuracy" for prefix in prefixes] * (len(failed) == len(rollouts))
        for prefix in prefixes:
            tally.add(f"{prefix}/problems", len(groups))
            tally.average(f"{prefix}/accuracy", fmean(rollout.correct for rollout in rollouts))
            tally.average(f"{prefix}/length", fmean(len(rollout.tokens) for rollout in rollouts))
            for outcome in (Outcome.CUT_OFF, Outcome.NO_ANSWER, Outcome.TIMED_OUT, Outcome.CHECKER_ERROR):
                tally.average(f"{prefix}/{outcome}", fmean(rollout.outcome is outcome for rollout in rollouts))
    return {name: value for name, value in tally.values().items() if name not in unscored}
