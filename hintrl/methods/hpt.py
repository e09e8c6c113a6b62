"""HPT (Lv et al., arXiv 2509.04419): RL where the policy has successes, and the reference solution where it has not."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps
from hintrl.methods.sft import reference_of, supervised_group
from hintrl.records import Problem, Prompt
from hintrl.support.options import option


@method(
    needs=["solution", "whole_solution", "single_turn"],
    loss={"clip": False, "divide_by_std": False, "aggregation": "sum", "entropy_weight": 0.001},
    most_correct=option(0),
)
def hpt(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    weak = group.collapsed or 0 < sum(rollout.correct for rollout in group.rollouts) <= context.options.most_correct
    reference = reference_of(problem)
    if weak and reference:
        group = yield from supervised_group(reference)
    return [group]
