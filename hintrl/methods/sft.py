"""Supervised fine-tuning on the reference solution, or on every reply of a chat. It samples nothing."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Asking, Context, Grade, Steps
from hintrl.records import Group, Problem, Prompt


def reference_of(problem: Problem) -> Grade | None:
    """The request for what the model should have written, if the problem says."""
    text = problem.replies or problem.solution
    return Grade(Prompt(problem, begins_replies=len(problem.replies) > 1), text) if text else None


def supervised_group(reference: Grade) -> Asking[Group]:
    """The reference as one supervised row."""
    rollout = yield reference
    return Group((rollout.as_supervised(),))


@method(needs=["solution", "whole_solution"], data={"supervised": True})
def sft(problem: Problem, context: Context) -> Steps:
    reference = reference_of(problem)
    return [(yield from supervised_group(reference))] if reference else []
