"""OPSD (Zhao et al., arXiv 2601.18734): the policy is pulled toward the initial model that has seen the solution."""

from hintrl.interface.method import Context, Sample, Steps, admitted, method
from hintrl.records import Problem, Prompt
from hintrl.teaching import wording
from hintrl.text.templates import fill


@method(needs=["solution"], reveals=True, samples=1, solution_template=wording.SOLUTION)
def opsd(problem: Problem, context: Context) -> Steps:
    told = Prompt(problem, fill(context.options.solution_template, solution=problem.solution))
    if not problem.solution or not (yield from admitted(told, context)):
        return []
    group = yield Sample(told.bare, context.options.samples)
    return [group.with_rollouts(rollout.with_advantages(0) for rollout in group.rollouts).taught_under(told)]
