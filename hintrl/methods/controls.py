"""Controls. Each equals `hint` in all but the hint's text, and so retries the problems that `hint` would."""

from hintrl.interface.method import Asking, Context, FindLeak, Sample, Steps, method
from hintrl.records import Problem, Prompt
from hintrl.text.answers import final_answers
from hintrl.text.templates import fill


def _in_place_of_hint(problem: Problem, context: Context, text: str | None) -> Steps:
    bare = Prompt(problem)
    group = yield Sample(bare)
    if group.collapsed and text is not None and (yield from _hint_would_retry(problem, context)):
        group = (yield Sample(bare.with_hint(text))).trained_under(bare)
    return [group]


def _hint_would_retry(problem: Problem, context: Context) -> Asking[bool]:
    """Not without a hint, or with one that is too long or leaks. On data with no hints at all, every problem counts."""
    if not problem.hints:
        return not any(other.hints for other in context.problems)
    hint = problem.hints[0]
    return context.fits(Prompt(problem, hint)) and not (context.options.skip_leaks and (yield FindLeak(hint)))


@method(skip_leaks=True)  # False matches `hint` under leaks.drop=False
def reroll(problem: Problem, context: Context) -> Steps:
    """Is it only the extra samples?"""
    return (yield from _in_place_of_hint(problem, context, ""))


@method(needs=["hints"], skip_leaks=True)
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
    return (yield from _in_place_of_hint(problem, context, hint))


@method(needs=["solution"], reveals=True, skip_leaks=True, template="{solution}\nThe answer is {answer}.")
def answer_hint(problem: Problem, context: Context) -> Steps:
    """Is a rise in reward only an illusion? The template adds the answer to a solution that does not end in it."""
    hint = problem.solution
    if hint and problem.answer and not hint.endswith(problem.answer) and not final_answers(hint):
        hint = fill(context.options.template, solution=hint, answer=problem.answer)
    return (yield from _in_place_of_hint(problem, context, hint))
