"""SDPO (arXiv 2601.20802): each rollout is taught under a correct one from its group, or the grader's feedback."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps, admitted
from hintrl.records import Problem, Prompt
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
    group, options, rollouts = (yield Sample(Prompt(problem))), context.options, []
    for rollout in group.rollouts:
        hint = ""
        if other := next((other for other in group.rollouts if other.correct and other is not rollout), None):
            hint = fill(options.solution_template, solution=after_thinking(other.text).strip())
        elif options.feedback and rollout.feedback:
            hint = fill(options.feedback_template, feedback=rollout.feedback)
        if hint and (yield from admitted(told := Prompt(problem, hint), context)):
            rollout = rollout.taught_under(told)
        rollouts.append(rollout.with_advantages(0))
    return [group.with_rollouts(rollouts)]
