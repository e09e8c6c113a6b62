"""SDAR (arXiv 2605.15155): GRPO without hints, and a gated pull toward the same tokens' scores under the hint."""

from hintrl.interface.method import Context, Sample, Steps, admitted, method
from hintrl.records import Problem, Prompt


@method(needs=["hints"])
def sdar(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    if not problem.hints:
        return [group]
    hinted = Prompt(problem, problem.hints[0])
    if (yield from admitted(hinted, context)):
        group = group.taught_under(hinted)
    return [group]
