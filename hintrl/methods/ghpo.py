"""GHPO (arXiv 2507.10628): a collapsed group is sampled again, with more and more of the solution."""

from types import SimpleNamespace

from hintrl.interface.method import Context, Sample, Steps, method, require
from hintrl.records import Problem, Prompt


def _needs(options: SimpleNamespace) -> list[str]:
    require(
        all(isinstance(x, int | float) and 0 < x <= 1 for x in options.shares), "shares", "numbers above 0, up to 1"
    )
    return ["solution"]


@method(needs=_needs, shares=(0.25, 0.5, 0.75))
def ghpo(problem: Problem, context: Context) -> Steps:
    group, solution = (yield Sample(Prompt(problem))), problem.solution or ""
    for level, share in enumerate(context.options.shares, 1):
        hinted = Prompt(problem, solution[: int(len(solution) * share)])
        if group.collapsed and hinted.hint:
            group = yield Sample(hinted, label=f"level_{level}")
    return [group]
