"""MFC (arXiv 2609.13997): a hint of the solution's first steps, which shortens as the problem is learnt."""

from types import SimpleNamespace

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps
from hintrl.records import Problem, Prompt
from hintrl.support.options import option
from hintrl.teaching import wording
from hintrl.text.steps import check_step_pattern, openings
from hintrl.text.templates import fill


def _needs(options: SimpleNamespace) -> list[str]:
    check_step_pattern(options.step_pattern)
    return ["solution"]


@method(
    needs=_needs,
    reveals=True,
    loss={"clip_high": 0.28, "kl_weight": 0.001},
    mastered_at=option(0.5, above=0, at_most=1),  # the share of a group that must be correct
    step_pattern="",  # a regular expression for one step; unset, a line or a sentence
    steps_template=wording.FIRST_STEPS,
)
def mfc(problem: Problem, context: Context) -> Steps:
    """Each visit gives a random number of steps, up to the problem's frontier, and trains under that prompt.

    The frontier starts at the whole solution, falls to any number that the model masters, and never rises.
    """
    options = context.options
    hints = openings(problem.solution or "", options.step_pattern)
    frontier = context.memory.get("frontier", len(hints))
    drawn = context.rng.randint(0, frontier)
    given = min(drawn, len(hints) - 1)  # never the last step, which has the answer

    prompt = Prompt(problem)
    if given > 0:
        prompt = prompt.with_hint(fill(options.steps_template, steps=hints[given - 1]))
    group = yield Sample(prompt)
    was_skipped = prompt.hinted and not group.hinted  # it was too long, so the bare question was sampled
    if group.accuracy >= options.mastered_at:
        frontier = 0 if was_skipped else drawn
    context.memory["frontier"] = frontier
    context.log("frontier", frontier)
    return [group]
