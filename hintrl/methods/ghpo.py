"""GHPO (arXiv 2507.10628) and OC-GRPO (arXiv 2607.19313): a collapsed group gets more and more of the solution."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Asking, Context, Sample, Steps
from hintrl.records import Group, Problem, Prompt
from hintrl.support.options import option


def _climb(problem: Problem, context: Context) -> Asking[Group]:
    """The first group that has a correct rollout, or else the last."""
    solution = problem.solution or ""
    group = yield Sample(Prompt(problem))
    for level, share in enumerate(context.options.shares, 1):
        opening = solution[: int(len(solution) * share)]
        if group.collapsed and opening:
            group = yield Sample(Prompt(problem, opening), label=f"level_{level}")
    return group


@method(
    needs=["solution"],
    reveals=True,
    loss={"aggregation": "token"},
    shares=option((0.25, 0.5, 0.75), above=0, at_most=1),
)
def ghpo(problem: Problem, context: Context) -> Steps:
    """The group is trained under the hint that it was sampled with."""
    group = yield from _climb(problem, context)
    return [group]


@method(
    needs=["solution"],
    reveals=True,
    loss={"function": "hintrl.rl.variants:oc_grpo"},
    shares=option((0.2, 0.4, 0.6, 0.8, 1.0), above=0, at_most=1),
)
def oc_grpo(problem: Problem, context: Context) -> Steps:
    """The group is trained under the bare question. `rl.variants.oc_grpo` corrects for the change of prompt."""
    group = yield from _climb(problem, context)
    return [group.trained_under(Prompt(problem))]
