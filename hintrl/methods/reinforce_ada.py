"""Reinforce-Ada (arXiv 2510.04996): no hint, but more samples until a group has both kinds of rollout."""

from statistics import fmean

from hintrl.keys import MOST_AT_ONCE
from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps
from hintrl.records import Group, Problem, Prompt, Rollout
from hintrl.support.options import option


@method(
    loss={"clip_high": 0.28, "dual_clip": 10.0, "aggregation": "token"},
    rounds=option(4, above=0, at_most=MOST_AT_ONCE),
    keep=option(4, at_least=2),
    balanced=True,
)
def reinforce_ada(problem: Problem, context: Context) -> Steps:
    options = context.options
    half = options.keep // 2
    drawn: list[Rollout] = []
    for _ in range(options.rounds):
        group = yield Sample(Prompt(problem))
        drawn += [rollout for rollout in group.rollouts if rollout.judged]
        right = [rollout for rollout in drawn if rollout.correct]
        wrong = [rollout for rollout in drawn if not rollout.correct]
        if min(len(right), len(wrong)) >= half if options.balanced else right:
            break
    context.log("drawn", len(drawn))
    right = right[: max(half, options.keep - len(wrong))]
    kept = right + wrong[: options.keep - len(right)]
    mean = fmean(rollout.reward for rollout in drawn) if drawn else 0
    return [Group(tuple(rollout.with_advantages(round(rollout.reward - mean, 12)) for rollout in kept))]
