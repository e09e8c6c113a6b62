"""On-policy distillation (Thinking Machines' tinker-cookbook): a second model scores the policy's own rollouts."""

from hintrl.interface.method import Context, Sample, Steps, method
from hintrl.records import Problem, Prompt


@method(samples=4)
def distil(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem), context.options.samples)
    return [group.taught_under(Prompt(problem))]
