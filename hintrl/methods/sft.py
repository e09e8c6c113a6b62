"""Supervised fine-tuning on the reference solution, or on every reply of a chat. It samples nothing."""

from hintrl.interface.method import Asking, Context, Grade, Steps, method
from hintrl.records import Ending, Group, Problem, Prompt


def reference_of(problem: Problem) -> Grade | None:
    """The request for what the model should have written, if the problem says."""
    text = problem.replies or problem.solution
    return Grade(Prompt(problem), text) if text else None


def supervised_group(reference: Grade, context: Context) -> Asking[Group]:
    """The reference as one supervised row. One that passes the cap is trained as far as that, with no stop token."""
    rollout = yield reference
    context.log("reference_cut_off", rollout.ended_by is Ending.LENGTH)
    return Group((rollout.as_supervised(),))


@method(needs=["solution"])
def sft(problem: Problem, context: Context) -> Steps:
    reference = reference_of(problem)
    return [(yield from supervised_group(reference, context))] if reference else []
