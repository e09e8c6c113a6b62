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
    options, half = context.options, context.options.keep // 2
    drawn: list[Rollout] = []
    for _ in range(options.rounds):
        drawn += [rollout for rollout in (yield Sample(Prompt(problem))).rollouts if rollout.judged]
        right, wrong = ([rollout for rollout in drawn if rollout.correct == side] for side in (True, False))
        if min(len(right), len(wrong)) >= half if options.balanced else right:
            break
    context.log("drawn", len(drawn))
    right = right[: max(half, options.keep - len(wrong))]
    kept, mean = right + wrong[: options.keep - len(right)], fmean(r.reward for r in drawn) if drawn else 0
    return [Group(tuple(rollout.with_advantages(round(rollout.reward - mean, 12)) for rollout in kept))]
