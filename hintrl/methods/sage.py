"""SAGE and SAGE-light (Liao et al., arXiv 2602.03143): the policy writes its own hints, and trains under them."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from hintrl.interface.method import Ask, Asking, Context, Sample, Steps, method, require
from hintrl.records import Group, Problem, Prompt
from hintrl.support.plugins import load_function
from hintrl.teaching import wording
from hintrl.teaching.parsing import LEVELS_PARSER, keys_for
from hintrl.text.templates import fill

TOP_LEVEL = 3
OPTIONS: dict[str, Any] = {
    "stored": False,  # take the levels from the data: the paper's offline ablation
    "train_under_hint": True,  # False: the paper's ablation that trains under the bare question
    "write_template": wording.LEVELS,
    "answer_template": wording.ANSWER,  # stands in for a solution that the data lacks
    "parser": LEVELS_PARSER,  # reply -> the levels, or None
    "attempts": 3,
    "free_attempts": 1,  # the later ones are held to the JSON's shape. The paper's three are all free
    "retry_temperature": 1.0,
    "max_hint_tokens": 1024,
}


def _needs(options: SimpleNamespace) -> list[str]:
    load_function(options.parser, "method.parser")
    require(options.attempts > 0 and options.max_hint_tokens > 0, "attempts and max_hint_tokens", "above 0")
    require(options.free_attempts >= 0, "free_attempts", "0 or more")
    require(0 <= getattr(options, "fixed_level", 0) <= TOP_LEVEL, "fixed_level", f"0 (off) to {TOP_LEVEL}")
    return ["levels"] if options.stored else []


def get_levels(problem: Problem, context: Context) -> Asking[Sequence[str]]:
    """All levels in one call, weakest first. Empty if no reply parses."""
    options = context.options
    solution = problem.solution or (problem.answer and fill(options.answer_template, answer=problem.answer))
    if options.stored or not solution:
        return problem.levels if options.stored else ()
    message = fill(options.write_template, question=problem.question, solution=solution)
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


@method(needs=_needs, fixed_level=0, **OPTIONS)  # above 0, only that level is tried: an ablation of the paper's
def sage(problem: Problem, context: Context) -> Steps:
    bare, fixed = Prompt(problem), context.options.fixed_level
    group = yield Sample(bare)
    if group.collapsed:
        usable, ladder = False, list(enumerate((yield from get_levels(problem, context)), 1))
        for level, hint in ladder[:fixed][-1:] if fixed else ladder:
            group = yield Sample(bare.with_hint(hint), label=f"level_{level}")
            usable |= group.hinted  # it is not, if the hint leaks or is too long
            if not group.collapsed:
                break
        context.log("usable_rate", usable)
    return _to_train(group, problem, context)


@method(needs=_needs, raise_at=0.1, lower_above=0.35, **OPTIONS)
def sage_light(problem: Problem, context: Context) -> Steps:
    """One round, at the level that this problem's last accuracy calls for."""
    memory, options = context.memory, context.options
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
