"""Scaf-GRPO (Zhang et al., arXiv 2510.19807): the least-hinted success replaces one failure."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps
from hintrl.records import Problem, Prompt
from hintrl.support.options import option


@method(
    needs=["tiers"], reveals=True, loss={"aggregation": "token"}, exempt_share=option(0.15, at_most=1), separator="\n"
)
def scaf_grpo(problem: Problem, context: Context) -> Steps:
    bare = Prompt(problem)
    group = yield Sample(bare)
    if not group.collapsed or context.step <= context.options.exempt_share * context.total_steps:
        return [group]
    for tier, chunks in problem.tiers:
        hints = [context.options.separator.join(chunks[: count + 1]) for count in range(len(chunks))]
        tries = yield [Sample(bare.with_hint(hint), 1, label=tier) for hint in hints]
        for (rollout,) in (one.rollouts for one in tries):
            if rollout.correct and rollout.sampled_under.hinted:  # one whose hint was skipped is a mere re-roll
                return [group.with_rollouts([*group.rollouts[:-1], rollout])]
    return [group]
