"""HINT (Wang et al., arXiv 2510.09388): a stored hint rescues a collapsed group."""

from hintrl.interface.method import Context, Sample, Steps, method
from hintrl.records import Problem, Prompt


@method(needs=["hints"])
def hint(problem: Problem, context: Context) -> Steps:
    """A collapsed group is replaced by one sampled with the hint, which is trained under the bare question."""
    bare = Prompt(problem)
    group = yield Sample(bare)
    if group.collapsed and problem.hints:
        retry = yield Sample(bare.with_hint(problem.hints[0]))
        group = retry.trained_under(bare)
    return [group]
