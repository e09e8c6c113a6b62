"""GRPO (Shao et al., arXiv 2402.03300): one group for each problem, and no hints."""

from hintrl.interface.method import Context, Sample, Steps
from hintrl.records import Problem, Prompt


def grpo(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    return [group]
