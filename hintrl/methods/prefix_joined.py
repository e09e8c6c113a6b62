"""Our own method: `hint_joined` for a model that gains more from a first step than from advice."""

from types import SimpleNamespace

from hintrl.methods.declarations import method
from hintrl.methods.hint_joined import join_retry
from hintrl.methods.requests import Context, Sample, Steps
from hintrl.records import Problem, Prompt
from hintrl.text.steps import check_step_pattern, openings


def _needs(options: SimpleNamespace) -> list[str]:
    check_step_pattern(options.step_pattern)
    return ["solution", "single_turn"]


@method(
    needs=_needs,
    reveals=True,
    step_pattern="",  # a regular expression for one step; unset, a line or a sentence
)
def prefix_joined(problem: Problem, context: Context) -> Steps:
    """Half of a collapsed group is sampled again after the solution's first step, which is trained with the rest.

    So taking that step earns an advantage over the failures that did not.
    """
    bare = Prompt(problem)
    group = yield Sample(bare)
    if not group.collapsed:
        return [group]
    starts = openings(problem.solution or "", context.options.step_pattern)
    if len(starts) < 2:  # an only step is the whole solution
        return [group]
    return (yield from join_retry(group, bare.with_prefix(starts[0]), context))
