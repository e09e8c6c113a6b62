"""Supervised fine-tuning on the reference solution. It samples nothing."""

from hintrl.interface.method import Asking, Context, Grade, Steps, method
from hintrl.records import Group, Outcome, Problem, Prompt


def reference_group(problem: Problem, context: Context) -> Asking[Group]:
    """The solution as one supervised row. One that passes the cap is trained as far as that, with no stop token."""
    reference = yield Grade(Prompt(problem), problem.solution or "")
    context.log("reference_cut_off", reference.outcome is Outcome.CUT_OFF)
    return Group((reference.as_supervised(),))


@method(needs=["solution"])
def sft(problem: Problem, context: Context) -> Steps:
    return [(yield from reference_group(problem, context))] if problem.solution else []
