"""QuestA (Li et al., arXiv 2507.13266): every question comes with the start of its solution."""

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Sample, Steps
from hintrl.records import Problem, Prompt
from hintrl.support.options import option
from hintrl.text.answers import after_thinking


def opening(solution: str, share: float) -> str:
    """The start of a solution: that share of its words, or of its characters where there are no spaces."""
    text = after_thinking(solution).strip()
    words = text.split(" ")
    return " ".join(words[: int(len(words) * share)]) if len(words) > 1 else text[: int(len(text) * share)]


@method(
    needs=["solution"],
    reveals=True,
    first_share=option(0.5, at_most=1),
    later_share=option(0.25, at_most=1),
    switch_at=option(0.05, at_most=1),
)
def questa(problem: Problem, context: Context) -> Steps:
    options = context.options
    early = context.step - 1 < options.switch_at * context.total_steps
    hint = opening(problem.solution or "", options.first_share if early else options.later_share)
    group = yield Sample(Prompt(problem, hint or None))
    return [group] if group.mixed else []
