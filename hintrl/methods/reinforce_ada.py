"""Reinforce-Ada (arXiv 2510.04996): no hint, but more samples until a group has both kinds of rollout."""

from statistics import fmean
from types import SimpleNamespace

from hintrl.interface.method import Context, Sample, Steps, method, require
from hintrl.records import Group, Problem, Prompt, Rollout


def _needs(options: SimpleNamespace) -> list[str]:
    require(options.rounds >= 1 and options.keep >= 2, "rounds", "at least 1, and method.keep at least 2")
    return []


@method(needs=_needs, rounds=4, keep=4, balanced=True)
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
