"""GRPO (Shao et al., arXiv 2402.03300): one group for each problem, and no hints. Its variants change the loss."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps
from hintrl.records import Problem, Prompt


@method()
def grpo(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    return [group]


@method(loss={"divide_by_std": False, "aggregation": "constant"})
def dr_grpo(problem: Problem, context: Context) -> Steps:
    """Dr. GRPO (arXiv 2503.20783): GRPO without its biases toward short answers and lopsided groups."""
    return (yield from grpo(problem, context))


# It rescores because in bfloat16, the gap between sampler and trainer alone could reach so tight a clip.
@method(loss={"ratio": "sequence", "clip_low": 3e-4, "clip_high": 4e-4, "rescore": True})
def gspo(problem: Problem, context: Context) -> Steps:
    """GSPO (arXiv 2507.18071): one importance ratio for a whole response, clipped tightly."""
    return (yield from grpo(problem, context))


@method(loss={"objective": "cispo", "aggregation": "token"})
def cispo(problem: Problem, context: Context) -> Steps:
    """CISPO (arXiv 2506.13585): the ratio is a capped weight, so every token keeps a gradient."""
    return (yield from grpo(problem, context))


@method(loss={"advantage": "hintrl.rl.variants:maxrl"})
def maxrl(problem: Problem, context: Context) -> Steps:
    """MaxRL (arXiv 2602.02710): advantages are divided by the group's mean reward."""
    return (yield from grpo(problem, context))
