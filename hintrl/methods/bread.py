"""BREAD (Zhang et al., arXiv 2506.17211): finds how much of the solution the policy needs to be given."""

import re

from hintrl.keys import MOST_AT_ONCE
from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps
from hintrl.records import Problem, Prompt
from hintrl.support.options import option


def prefixes(solution: str, episodes: int) -> list[str]:
    """The solution up to the end of each episode but the last. Cuts fall between sentences, else between words."""
    for boundary in (r"(?<=[.!?])\s+|\n+", r"\s+", r"(?<=.)(?=.)"):
        if cuts := [match.start() for match in re.finditer(boundary, solution.strip())]:
            break
    pieces = len(cuts) + 1
    chosen = sorted({round(pieces * n / episodes) for n in range(1, episodes)} - {0, pieces})
    return [solution.strip()[: cuts[n - 1]] for n in chosen]


@method(needs=["solution", "single_turn"], reveals=True, episodes=option(10, at_least=2, at_most=MOST_AT_ONCE))
def bread(problem: Problem, context: Context) -> Steps:
    bare = Prompt(problem)
    first = yield Sample(bare)
    if not first.collapsed:
        return [first]
    starts = map(bare.with_prefix, prefixes(problem.solution or "", context.options.episodes))
    candidates = list(filter(context.fits, starts))
    low, high = 0, len(candidates) - 1
    while low <= high:
        middle = (low + high) // 2
        group = yield Sample(candidates[middle])
        if group.mixed:
            context.log("episodes_given", middle + 1)
            return [group]
        low, high = (low, middle - 1) if group.accuracy else (middle + 1, high)
    return [first]
