"""RLSD (arXiv 2604.03128): GRPO, with each token's advantage weighted by a teacher that has seen the answer."""

from hintrl.interface.method import Context, Sample, Steps, admitted, method
from hintrl.records import Problem, Prompt
from hintrl.teaching import wording
from hintrl.text.templates import fill


@method(reveals=True, answer_template=wording.ANSWER)
def rlsd(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    told = Prompt(problem, fill(context.options.answer_template, answer=problem.answer))
    has_advantage = len({rollout.reward for rollout in group.rollouts}) > 1
    if has_advantage and problem.answer and (yield from admitted(told, context)):
        group = group.taught_under(told)
    return [group]
