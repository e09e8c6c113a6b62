"""HPT (Lv et al., arXiv 2509.04419): RL where the policy has successes, and the reference solution where it has not."""

from hintrl.interface.method import Context, Sample, Steps, method
from hintrl.methods.sft import reference_group
from hintrl.records import Problem, Prompt


@method(needs=["solution"], most_correct=0)
def hpt(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    weak = group.collapsed or 0 < sum(rollout.correct for rollout in group.rollouts) <= context.options.most_correct
    if weak and problem.solution:
        group = yield from reference_group(problem, context)
    return [group]
