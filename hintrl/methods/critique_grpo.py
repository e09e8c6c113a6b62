"""Critique-GRPO (Zhang et al., arXiv 2506.03106): the policy refines its responses, and one refinement joins them."""

from collections.abc import Sequence
from types import SimpleNamespace

from hintrl.methods.declarations import method
from hintrl.methods.luffy import SHAPED_LOSS
from hintrl.methods.requests import Ask, Asking, Context, Sample, Steps
from hintrl.records import Problem, Prompt, Rollout
from hintrl.support.options import option
from hintrl.teaching import wording
from hintrl.text.templates import cut_middle, fill


def _needs(options: SimpleNamespace) -> list[str]:
    return ["teacher"] if options.critique == "teacher" else []


@method(
    needs=_needs,
    reveals=True,
    loss=SHAPED_LOSS,
    critique=option("answer", choices=("verdict", "answer", "teacher")),
    verdict_template="The attempt is {verdict}.",
    answer_template="The attempt is {verdict}. The right answer is {answer}.",
    teacher_template=wording.CRITIQUE,
    refine_template=wording.REFINE,
)
def critique_grpo(problem: Problem, context: Context) -> Steps:
    bare = Prompt(problem)
    group = yield Sample(bare, context.group_size - 1)
    critiques = yield from _critiques(problem, group.rollouts, context)
    prompts = [
        _refining(bare, r.text, critique, context) for r, critique in zip(group.rollouts, critiques, strict=True)
    ]
    refined = [one.trained_under(bare).rollouts[0] for one in (yield [Sample(prompt, 1) for prompt in prompts])]
    best = next((r for r in refined if r.correct), None) or max(refined, key=lambda r: (r.judged, r.reward))
    return [group.with_rollouts([*group.rollouts, best.as_off_policy()])]


def _critiques(problem: Problem, rollouts: Sequence[Rollout], context: Context) -> Asking[list[str]]:
    """A critique of each rollout. Where the teacher fails, the bare verdict stands in."""
    options = context.options
    known = {"question": problem.question, "answer": problem.answer}
    template = options.answer_template if options.critique == "answer" and problem.answer else options.verdict_template
    plain = [fill(template, verdict="right" if rollout.correct else "wrong", **known) for rollout in rollouts]
    if options.critique != "teacher":
        return plain
    attempts = [cut_middle(rollout.text, context.message_chars // 2) for rollout in rollouts]
    messages = [fill(options.teacher_template, attempt=attempt, **known) for attempt in attempts]
    written = yield [Ask(message, label="critique", shorten=True) for message in messages]
    return [text or verdict for text, verdict in zip(written, plain, strict=True)]


def _refining(bare: Prompt, attempt: str, critique: str, context: Context) -> Prompt:
    """The attempt is cut in the middle until the prompt fits."""
    while True:
        prompt = bare.with_hint(fill(context.options.refine_template, attempt=attempt, critique=critique))
        if not attempt or context.fits(prompt):
            return prompt
        attempt = cut_middle(attempt, len(attempt) * 3 // 4)
