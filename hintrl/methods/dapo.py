"""DAPO (Yu et al., arXiv 2503.14476): a soft penalty on length, and no group of constant correctness."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps
from hintrl.records import Problem, Prompt
from hintrl.support.options import option


def overlong_penalty(length: int, cap: int, buffer: float) -> float:
    """-max(0, L - (cap - B)) / B: 0 until the last B tokens, and -1 at the cap."""
    return -max(0.0, length - (cap - buffer)) / buffer if buffer else 0.0


@method(
    rollout={"max_rounds": 10},
    loss={"clip_high": 0.28, "aggregation": "token"},
    overlong_share=option(0.2, at_most=1),
)
def dapo(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    if not group.mixed:
        return []  # with rollout.max_rounds above 1, a fresh problem takes its place
    cap = context.max_new_tokens
    buffer = cap * context.options.overlong_share
    return [
        group.with_rollouts(
            r.with_reward(r.reward + overlong_penalty(len(r.tokens), cap, buffer)) for r in group.rollouts
        )
    ]
