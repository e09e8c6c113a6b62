"""Controls. Each equals `hint` in all but the hint's text."""

from hintrl.interface.method import Context, Steps, method
from hintrl.methods.hint import retry_on_collapse
from hintrl.records import Problem
from hintrl.text.answers import final_answers
from hintrl.text.templates import fill


def reroll(problem: Problem, context: Context) -> Steps:
    """Is it only the extra samples?"""
    return (yield from retry_on_collapse(problem, ""))


@method(needs=["hints"])
def wrong_hint(problem: Problem, context: Context) -> Steps:
    """Is it only the extra text?"""
    problems, hint = context.problems, None
    if problem.hints:
        start = context.rng.randrange(len(problems))
        others = (problems[(start + n) % len(problems)] for n in range(len(problems)))
        hint = next(
            (
                p.hints[0]
                for p in others
                if p.hints and p.hints[0] != problem.hints[0] and p.question != problem.question
            ),
            None,
        )
    return (yield from retry_on_collapse(problem, hint))


@method(needs=["solution"], template="{solution}\nThe answer is {answer}.")
def answer_hint(problem: Problem, context: Context) -> Steps:
    """Is a rise in reward only an illusion? The template adds the answer to a solution that does not end in it."""
    hint = problem.solution
    if hint and problem.answer and not hint.endswith(problem.answer) and not final_answers(hint):
        hint = fill(context.options.template, solution=hint, answer=problem.answer)
    return (yield from retry_on_collapse(problem, hint))
