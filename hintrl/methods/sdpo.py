"""SDPO (arXiv 2601.20802): each rollout is taught under a correct one from its group, or the grader's feedback."""

from types import SimpleNamespace

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps, admitted
from hintrl.records import Group, Problem, Prompt, Rollout
from hintrl.teaching import wording
from hintrl.text.answers import after_thinking
from hintrl.text.templates import fill


@method(
    reveals=True,
    loss={
        "function": "hintrl.rl.variants:sdpo",
        "teacher": "average",
        "divergence": "jensen_shannon",
        "divergence_top_k": 100,
        "gap_weight_cap": 2.0,
    },
    feedback=True,
    solution_template=wording.SOLUTION,
    feedback_template=wording.FEEDBACK,
)
def sdpo(problem: Problem, context: Context) -> Steps:
    group = yield Sample(Prompt(problem))
    rollouts = []
    for rollout in group.rollouts:
        told = Prompt(problem, _privileged_text(rollout, group, context.options))
        if told.hint and (yield from admitted(told, context)):
            rollout = rollout.taught_under(told)
        rollouts.append(rollout.with_advantages(0))
    return [group.with_rollouts(rollouts)]


def _privileged_text(rollout: Rollout, group: Group, options: SimpleNamespace) -> str:
    """What the teacher is shown: another correct rollout, or else this one's feedback. "" if there is neither."""
    others = [other for other in group.rollouts if other.correct and other is not rollout]
    if others:
        return fill(options.solution_template, solution=after_thinking(others[0].text).strip())
    if options.feedback and rollout.feedback:
        return fill(options.feedback_template, feedback=rollout.feedback)
    return ""
