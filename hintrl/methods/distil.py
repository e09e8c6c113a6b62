"""On-policy distillation (Thinking Machines' tinker-cookbook): a second model scores the policy's own rollouts."""

from hintrl.keys import MOST_AT_ONCE
from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps
from hintrl.records import Problem, Prompt
from hintrl.support.options import option


@method(
    loss={
        "function": "hintrl.rl.variants:distil",
        "teacher": "model",
        "divergence": "none",
        "clip": False,
        "aggregation": "token",
    },
    samples=option(4, above=0, at_most=MOST_AT_ONCE),
)
def distil(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem), context.options.samples)
    return [group.taught_under(Prompt(problem))]
