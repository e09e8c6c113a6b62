"""OPSD (Zhao et al., arXiv 2601.18734): the policy is pulled toward the initial model that has seen the solution."""

from hintrl.keys import MOST_AT_ONCE
from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps, admitted
from hintrl.records import Problem, Prompt
from hintrl.support.options import option
from hintrl.teaching import wording
from hintrl.text.templates import fill


@method(
    needs=["solution"],
    reveals=True,
    loss={"teacher": "initial", "divergence": "jensen_shannon", "aggregation": "token"},
    samples=option(1, above=0, at_most=MOST_AT_ONCE),
    solution_template=wording.SOLUTION,
)
def opsd(problem: Problem, context: Context) -> Steps:
    told = Prompt(problem, fill(context.options.solution_template, solution=problem.solution))
    if not problem.solution or not (yield from admitted(told, context)):
        return []
    group = yield Sample(told.bare, context.options.samples)
    return [group.with_rollouts(rollout.with_advantages(0) for rollout in group.rollouts).taught_under(told)]
