"""HPT (Lv et al., arXiv 2509.04419): RL where the policy has successes, and the reference solution where it has not."""

from hintrl.interface.method import Context, Sample, Steps, method
from hintrl.methods.sft import reference_of, supervised_group
from hintrl.records import Problem, Prompt


@method(needs=["solution", "whole_solution", "single_turn"], most_correct=0)
def hpt(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    weak = group.collapsed or 0 < sum(rollout.correct for rollout in group.rollouts) <= context.options.most_correct
    reference = reference_of(problem)
    if weak and reference:
        group = yield from supervised_group(reference)
    return [group]
