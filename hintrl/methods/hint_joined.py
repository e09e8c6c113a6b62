"""Our own method, between HINT and Scaf-GRPO: hinted rollouts are compared with the failures that they follow."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps, admitted
from hintrl.records import Group, Problem, Prompt


@method(needs=["hints"])
def hint_joined(problem: Problem, context: Context) -> Steps:
    """Half of a collapsed group is sampled again with the hint. All are trained under the bare question.

    So taking the hint's way earns an advantage even where it always works.
    """
    bare = Prompt(problem)
    group = yield Sample(bare)
    if not (group.collapsed and problem.hints):
        return [group]
    return (yield from join_retry(group, bare.with_hint(problem.hints[0]), context))


def join_retry(group: Group, helped: Prompt, context: Context) -> Steps:
    """The group with half of it sampled again under `helped`, to be trained bare. Any forced start is trained too."""
    if not (yield from admitted(helped, context)):
        return [group]
    retried = context.group_size // 2
    retry = yield Sample(helped, retried)
    failures = group.rollouts[: context.group_size - retried]
    return [group.with_rollouts([*failures, *retry.rollouts]).trained_under(helped.bare, train_start=True)]
