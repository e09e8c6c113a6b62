"""Rejection-sampling fine-tuning, with STaR's retry as an option (Zelikman et al., arXiv 2203.14465)."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps
from hintrl.records import Problem, Prompt
from hintrl.teaching import wording
from hintrl.text.templates import fill


@method(reveals=True, retry=False, answer_template=wording.ANSWER)
def rft(problem: Problem, context: Context) -> Steps:
    bare = Prompt(problem)
    group = yield Sample(bare)
    if group.collapsed and context.options.retry and problem.answer:
        hint = fill(context.options.answer_template, answer=problem.answer)
        group = (yield Sample(bare.with_hint(hint))).trained_under(bare)
    correct = [rollout.as_supervised() for rollout in group.rollouts if rollout.correct]
    return [group.with_rollouts(correct)] if correct else []
