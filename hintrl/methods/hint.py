"""HINT (Wang et al., arXiv 2510.09388): a stored hint rescues a collapsed group."""

from hintrl.interface.method import Context, Sample, Steps, method
from hintrl.records import Problem, Prompt


def retry_on_collapse(problem: Problem, hint: str | None) -> Steps:
    """A collapsed group is replaced by one sampled with `hint`, which is trained under the bare question."""
    bare = Prompt(problem)
    group = yield Sample(bare)
    if group.collapsed and hint is not None:
        retry = yield Sample(bare.with_hint(hint))
        group = retry.trained_under(bare)
    return [group]


@method(needs=["hints"])
def hint(problem: Problem, context: Context) -> Steps:
    return (yield from retry_on_collapse(problem, problem.hints[0] if problem.hints else None))
