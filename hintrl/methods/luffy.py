"""LUFFY (Yan et al., arXiv 2504.14945): the reference solution is one member of every group."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Grade, Sample, Steps
from hintrl.records import Problem, Prompt

SHAPED_LOSS = {"clip": False, "divide_by_std": False, "aggregation": "constant", "entropy_weight": 0.001}


@method(needs=["solution", "correct_solution", "single_turn"], loss=SHAPED_LOSS)
def luffy(problem: Problem, context: Context) -> Steps:
    bare = Prompt(problem)
    if not problem.solution:
        return [(yield Sample(bare))]
    group, reference = yield [Sample(bare, context.group_size - 1), Grade(bare, problem.solution)]
    context.log("reference_correct", reference.correct)
    if not reference.correct:  # it would be pushed down
        return [group]
    return [group.with_rollouts([*group.rollouts, reference.as_off_policy()])]
