"""HINT's trigger with OPSD's loss: a collapsed group is taught under its hint, and nothing is sampled again."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps, admitted
from hintrl.records import Problem, Prompt


@method(needs=["hints"], loss={"teacher": "initial"})
def hint_distil(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    if not (group.collapsed and problem.hints):
        return [group]
    hinted = Prompt(problem, problem.hints[0])
    if (yield from admitted(hinted, context)):
        group = group.taught_under(hinted)
    return [group]
