"""Controls. Each equals `hint` in all but the hint's text, and so retries the problems that `hint` would."""

from hintrl.methods.declarations import method
from hintrl.methods.hint import AAPO
from hintrl.methods.requests import Asking, Context, FindLeak, Sample, Steps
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
    """Whether `hint` would retry. On data with no hints at all, every problem counts."""
    if not problem.hints:
        return not any(other.hints for other in context.problems)
    hint = problem.hints[0]
    return context.fits(Prompt(problem, hint)) and not (context.options.skip_leaks and (yield FindLeak(hint)))


@method(loss=AAPO, skip_leaks=True)  # False matches `hint` under leaks.drop=False
def reroll(problem: Problem, context: Context) -> Steps:
    """A collapsed group is sampled again with no hint. It measures what the extra samples alone gain."""
    return (yield from _in_place_of_hint(problem, context, ""))


@method(needs=["hints"], loss=AAPO, skip_leaks=True)
def wrong_hint(problem: Problem, context: Context) -> Steps:
    """A collapsed group gets another problem's hint. It measures what extra text alone gains."""
    problems = context.problems
    hint = None
    if problem.hints:
        start = context.rng.randrange(len(problems))
        others = (problems[(start + n) % len(problems)] for n in range(len(problems)))
        hints = (other.hints[0] for other in others if other.hints and other.question != problem.question)
        hint = next((text for text in hints if text != problem.hints[0]), None)
    return (yield from _in_place_of_hint(problem, context, hint))


@method(needs=["solution"], reveals=True, loss=AAPO, skip_leaks=True, template="{solution}\nThe answer is {answer}.")
def answer_hint(problem: Problem, context: Context) -> Steps:
    """A collapsed group is shown the solution and its answer. Its reward rises even where nothing is learnt."""
    hint = problem.solution
    if hint and problem.answer and not hint.endswith(problem.answer) and not final_answers(hint):
        hint = fill(context.options.template, solution=hint, answer=problem.answer)
    return (yield from _in_place_of_hint(problem, context, hint))
