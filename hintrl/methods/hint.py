"""HINT with AAPO (Wang et al., arXiv 2510.09388): a stored hint rescues a collapsed group."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps
from hintrl.records import Problem, Prompt

AAPO = {"affinity_lambda": 1.0}  # the gate responds to how far the weights have moved since sampling


@method(needs=["hints"], loss=AAPO)
def hint(problem: Problem, context: Context) -> Steps:
    """A collapsed group is replaced by one sampled with the hint, which is trained under the bare question."""
    bare = Prompt(problem)
    group = yield Sample(bare)
    if group.collapsed and problem.hints:
        retry = yield Sample(bare.with_hint(problem.hints[0]))
        group = retry.trained_under(bare)
    return [group]


@method(needs=["hints"], loss={**AAPO, "hinted_old_log_probs": "sampler"})
def hint_is(problem: Problem, context: Context) -> Steps:
    """HINT with true importance sampling: the gate responds to how far the hint moved the policy."""
    return (yield from hint(problem, context))
