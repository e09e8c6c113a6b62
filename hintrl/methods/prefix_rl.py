"""PrefixRL (arXiv 2601.18795): a hard problem is trained bare, and from three starts of one success. Nothing fades."""

import math
import random
from types import SimpleNamespace

from hintrl.errors import HintRLError
from hintrl.keys import MOST_AT_ONCE
from hintrl.methods.declarations import method
from hintrl.methods.requests import Asking, Context, Grade, Sample, Steps
from hintrl.records import Group, Problem, Prompt, Rollout
from hintrl.support.options import option


def _needs(options: SimpleNamespace) -> list[str]:
    if options.least_share > options.most_share:
        raise HintRLError("method.least_share must be at most method.most_share.")
    return ["single_turn", "solution"] if options.source == "solution" else ["single_turn"]


@method(
    needs=_needs,
    reveals=True,
    loss={"divide_by_std": False},
    source=option("search", choices=("search", "solution")),  # of the success that is cut
    attempts=option(256, at_most=MOST_AT_ONCE),  # of the search
    prefixes=option(3, above=0, at_most=64),
    least_share=option(0.4, below=1),
    most_share=option(0.8, below=1),
)
def prefix_rl(problem: Problem, context: Context) -> Steps:
    bare = Prompt(problem)
    group = yield Sample(bare)
    memory = context.memory
    if "cuts" not in memory:
        success = (yield from _find_success(problem, group, context)) if group.collapsed else None
        memory["cuts"] = draw_cuts(len(success.tokens), context.options, context.rng) if success else []
        memory["success"] = success.tokens[: max(memory["cuts"])] if success else ()
    context.log("prefixed", bool(memory["cuts"]))
    branches = yield [Sample(bare.branch(memory["success"], tokens=cut)) for cut in memory["cuts"]]
    return [group, *branches]


def draw_cuts(length: int, options: SimpleNamespace, rng: random.Random) -> list[int]:
    """How many tokens each prefix keeps of a success of that length."""
    most = math.floor(round(options.most_share * length, 6))
    least = min(math.ceil(round(options.least_share * length, 6)), most)
    return [rng.randint(least, most) for _ in range(options.prefixes)]


def _find_success(problem: Problem, group: Group, context: Context) -> Asking[Rollout | None]:
    """A correct rollout of a problem whose first group has none. The search goes in rounds that double."""
    if context.options.source == "solution":
        supplied = (yield Grade(Prompt(problem), problem.solution)) if problem.solution else None
        return supplied if supplied and supplied.correct else None
    tried = len(group.rollouts)
    while group.collapsed and tried < context.options.attempts:
        group = yield Sample(Prompt(problem), min(tried, context.options.attempts - tried))
        tried += len(group.rollouts)
    return next((rollout for rollout in group.rollouts if rollout.correct), None)
