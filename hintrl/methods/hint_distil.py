"""HINT's trigger with OPSD's loss: a collapsed group is taught under its hint, and nothing is sampled again."""

from hintrl.interface.method import Context, Sample, Steps, admitted, method
from hintrl.records import Problem, Prompt


@method(needs=["hints"])
def hint_distil(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    if (
        group.collapsed
        and problem.hints
        and (yield from admitted(hinted := Prompt(problem, problem.hints[0]), context))
    ):
        group = group.taught_under(hinted)
    return [group]
