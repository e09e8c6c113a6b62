"""POPE (arXiv 2601.18779): a hard problem is trained bare, and with the shortest start of its solution that helps."""

import math

from hintrl.keys import MOST_AT_ONCE
from hintrl.methods.declarations import method
from hintrl.methods.questa import opening
from hintrl.methods.requests import Asking, Context, Sample, Steps
from hintrl.records import Group, Problem, Prompt
from hintrl.support.options import option
from hintrl.teaching import wording
from hintrl.text.templates import fill

FALLBACK_SHARE = 0.25


@method(
    needs=["solution"],
    reveals=True,
    loss={"clip_low": 1.0, "clip_high": 4.0, "dual_clip": 5.0},  # the ratio is limited to [0, 5]
    attempts=option(128, at_most=MOST_AT_ONCE),
    spacing=option(0.05, at_least=0.01, below=1),
    prefix_template=wording.CONTINUE,
)
def pope(problem: Problem, context: Context) -> Steps:
    bare = yield Sample(Prompt(problem))
    if "share" not in context.memory:
        context.memory["share"] = yield from _find_share(problem, bare, context)
    share = context.memory["share"]
    context.log("share", share)
    guided = _guided(problem, share, context)
    return [bare, (yield Sample(guided))] if guided.hinted and context.fits(guided) else [bare]


def _find_share(problem: Problem, first: Group, context: Context) -> Asking[float]:
    """The share of the solution to give. It is 0 if the problem is solved in so many attempts without help."""
    options = context.options
    group = first
    tried = len(first.rollouts)
    while group.collapsed and problem.solution and tried < options.attempts:  # in rounds that double
        group = yield Sample(Prompt(problem), min(tried, options.attempts - tried))
        tried += len(group.rollouts)
    if not group.collapsed:
        return 0.0
    shares = (n * options.spacing for n in range(math.ceil(round(1 / options.spacing, 6)) - 1, 0, -1))
    shortest = {_guided(problem, share, context): share for share in shares}
    for prompt in reversed(shortest):
        if prompt.hinted and context.fits(prompt) and (yield Sample(prompt, label="search")).accuracy:
            return shortest[prompt]
    return context.rng.uniform(0, FALLBACK_SHARE)


def _guided(problem: Problem, share: float, context: Context) -> Prompt:
    prefix = opening(problem.solution or "", share)
    return Prompt(problem, fill(context.options.prefix_template, prefix=prefix) if prefix else None)
