"""LUFFY (Yan et al., arXiv 2504.14945): the reference solution is one member of every group."""

from hintrl.interface.method import Context, Grade, Sample, Steps, method
from hintrl.records import Problem, Prompt


@method(needs=["solution", "correct_solution", "single_turn"])
def luffy(problem: Problem, context: Context) -> Steps:
    bare = Prompt(problem)
    if not problem.solution:
        return [(yield Sample(bare))]
    group, reference = yield [Sample(bare, context.group_size - 1), Grade(bare, problem.solution)]
    context.log("reference_correct", reference.correct)
    if not reference.correct:  # it would be pushed down
        return [group]
    return [group.with_rollouts([*group.rollouts, reference.as_off_policy()])]
