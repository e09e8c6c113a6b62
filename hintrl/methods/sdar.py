"""SDAR (arXiv 2605.15155): GRPO without hints, and a gated pull toward the same tokens' scores under the hint."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps, admitted
from hintrl.records import Problem, Prompt


@method(
    needs=["hints"],
    loss={"function": "hintrl.rl.variants:sdar", "teacher": "current", "divergence": "none", "aggregation": "token"},
)
def sdar(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    if not problem.hints:
        return [group]
    hinted = Prompt(problem, problem.hints[0])
    if (yield from admitted(hinted, context)):
        group = group.taught_under(hinted)
    return [group]
