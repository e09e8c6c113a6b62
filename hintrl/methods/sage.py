"""SAGE and SAGE-light (Liao et al., arXiv 2602.03143): the policy writes its own hints, and trains under them."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from hintrl.keys import MOST_AT_ONCE
from hintrl.methods.declarations import method
from hintrl.methods.requests import Ask, Asking, Context, Sample, Steps
from hintrl.records import Group, Problem, Prompt
from hintrl.support.options import option
from hintrl.support.plugins import load_function
from hintrl.teaching import wording
from hintrl.teaching.parsing import LEVELS_PARSER, keys_for
from hintrl.text.steps import without_calculator_marks
from hintrl.text.templates import fill

TOP_LEVEL = 3
SHARED: dict[str, Any] = {
    "loss": {"clip_high": 0.28, "aggregation": "token"},
    "stored": False,  # take the levels from the data: the paper's offline ablation
    "train_under_hint": True,  # False: the paper's ablation that trains under the bare question
    "write_template": wording.LEVELS,
    "answer_template": wording.ANSWER,  # stands in for a solution that the data lacks
    "parser": LEVELS_PARSER,  # reply -> the levels, or None
    "attempts": option(3, above=0, at_most=MOST_AT_ONCE),
    "free_attempts": option(1),  # the later ones are held to the JSON's shape. The paper's three are all free
    "retry_temperature": option(1.0),
    "max_hint_tokens": option(1024, above=0),
}


def _needs(options: SimpleNamespace) -> list[str]:
    load_function(options.parser, "method.parser")
    return ["levels"] if options.stored else []


def get_levels(problem: Problem, context: Context) -> Asking[Sequence[str]]:
    """The problem's levels of hint, weakest first, from one call. Empty if no reply parses."""
    options = context.options
    solution = problem.solution or (problem.answer and fill(options.answer_template, answer=problem.answer))
    if options.stored or not solution:
        return problem.levels if options.stored else ()
    message = fill(options.write_template, question=problem.question, solution=without_calculator_marks(solution))
    for attempt in range(options.attempts):
        keys = keys_for(options.parser) if attempt >= options.free_attempts else ()
        temperature = options.retry_temperature if attempt else 0.0
        reply = yield Ask(message, temperature, options.max_hint_tokens, policy=True, label="levels", keys=keys)
        levels = load_function(options.parser, "method.parser")(reply)
        context.log("parse_rate", bool(levels))
        if levels:
            return levels
    return ()


def _to_train(group: Group, problem: Problem, context: Context) -> list[Group]:
    return [group if context.options.train_under_hint else group.trained_under(Prompt(problem))]


# With a fixed level, only that one is tried, which is an ablation of the paper's.
@method(needs=_needs, fixed_level=option(0, at_most=TOP_LEVEL), **SHARED)
def sage(problem: Problem, context: Context) -> Steps:
    bare = Prompt(problem)
    fixed = context.options.fixed_level
    group = yield Sample(bare)
    if group.collapsed:
        hints = yield from get_levels(problem, context)
        levels = list(enumerate(hints, 1))
        usable = False
        for level, hint in levels[:fixed][-1:] if fixed else levels:
            group = yield Sample(bare.with_hint(hint), label=f"level_{level}")
            usable |= group.hinted  # it is not, if the hint leaks or is too long
            if not group.collapsed:
                break
        context.log("usable_rate", usable)
    return _to_train(group, problem, context)


@method(needs=_needs, raise_at=option(0.1, at_most=1), lower_above=option(0.35, at_most=1), **SHARED)
def sage_light(problem: Problem, context: Context) -> Steps:
    """One round, at the level that this problem's last accuracy calls for."""
    memory = context.memory
    options = context.options
    level = memory.get("level", 0)
    if "accuracy" in memory and memory["accuracy"] <= options.raise_at:
        level = min(level + 1, TOP_LEVEL)
    elif "accuracy" in memory and memory["accuracy"] > options.lower_above:
        level = max(level - 1, 0)
    context.log("level", level)

    request = Sample(Prompt(problem))
    if level and (levels := (yield from get_levels(problem, context)) or memory.get("hints")):
        memory["hints"] = list(levels)
        request = Sample(request.prompt.with_hint(levels[:level][-1]), label=f"level_{level}")
    group = yield request
    if level:
        context.log("usable_rate", group.hinted)
    memory.update(level=level, accuracy=group.accuracy)
    return _to_train(group, problem, context)
