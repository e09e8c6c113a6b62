"""QuestA (Li et al., arXiv 2507.13266): every question comes with the start of its solution."""

from types import SimpleNamespace

from hintrl.interface.method import Context, Sample, Steps, method, require
from hintrl.records import Problem, Prompt
from hintrl.text.answers import after_thinking


def opening(solution: str, share: float) -> str:
    """That share of the words, or of the characters where there are no spaces."""
    text = after_thinking(solution).strip()
    words = text.split(" ")
    return " ".join(words[: int(len(words) * share)]) if len(words) > 1 else text[: int(len(text) * share)]


def _needs(options: SimpleNamespace) -> list[str]:
    for name in ("first_share", "later_share", "switch_at"):
        require(0 <= getattr(options, name) <= 1, name, "between 0 and 1")
    return ["solution"]


@method(needs=_needs, reveals=True, first_share=0.5, later_share=0.25, switch_at=0.05)
def questa(problem: Problem, context: Context) -> Steps:
    options = context.options
    early = context.step - 1 < options.switch_at * context.total_steps
    hint = opening(problem.solution or "", options.first_share if early else options.later_share)
    group = yield Sample(Prompt(problem, hint or None))
    return [group] if group.mixed else []
