"""RLSD (arXiv 2604.03128): GRPO, with each token's advantage weighted by a teacher that has seen the answer."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps, admitted
from hintrl.records import Problem, Prompt
from hintrl.teaching import wording
from hintrl.text.templates import fill


@method(
    reveals=True,
    loss={
        "function": "hintrl.rl.variants:rlsd",
        "teacher": "copy",
        "divergence": "none",
        "clip_high": 0.28,
        "dual_clip": 3.0,
        "aggregation": "token",
    },
    answer_template=wording.ANSWER,
)
def rlsd(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    told = Prompt(problem, fill(context.options.answer_template, answer=problem.answer))
    has_advantage = len({rollout.reward for rollout in group.rollouts}) > 1
    if has_advantage and problem.answer and (yield from admitted(told, context)):
        group = group.taught_under(told)
    return [group]
