"""SAGE and SAGE-light (Liao et al., arXiv 2602.03143): the policy writes its own hints, and trains under them."""

from collections.abc import Sequence
from types import SimpleNamespace

from hintrl.interface.method import Ask, Asking, Context, Sample, Steps, method, require
from hintrl.records import Problem, Prompt
from hintrl.support.plugins import load_function
from hintrl.teaching import wording
from hintrl.text.templates import fill

TOP_LEVEL = 3
OPTIONS = {
    "stored": False,  # take the levels from the data: the paper's offline ablation
    "write_template": wording.LEVELS,
    "parser": "hintrl.teaching.parsing:parse_levels",  # reply -> the levels, or None
    "attempts": 3,
    "retry_temperature": 1.0,
    "max_hint_tokens": 1024,
}


def _needs(options: SimpleNamespace) -> list[str]:
    load_function(options.parser, "method.parser")
    require(options.attempts > 0 and options.max_hint_tokens > 0, "attempts and max_hint_tokens", "above 0")
    return ["levels" if options.stored else "solution"]


def get_levels(problem: Problem, context: Context) -> Asking[Sequence[str]]:
    """All levels in one call, weakest first. Empty if no reply parses."""
    options = context.options
    if options.stored or not problem.solution:
        return problem.levels if options.stored else ()
    message = fill(options.write_template, question=problem.question, solution=problem.solution)
    for attempt in range(options.attempts):
        temperature = options.retry_temperature if attempt else 0.0
        reply = yield Ask(message, temperature, options.max_hint_tokens, policy=True, label="levels")
        levels = load_function(options.parser, "method.parser")(reply)
        context.log("parse_rate", bool(levels))
        if levels:
            return levels
    return ()


@method(needs=_needs, **OPTIONS)
def sage(problem: Problem, context: Context) -> Steps:
    bare = Prompt(problem)
    group = yield Sample(bare)
    if group.collapsed:
        for level, hint in enumerate((yield from get_levels(problem, context)), 1):
            group = yield Sample(bare.with_hint(hint), label=f"level_{level}")
            if not group.collapsed:
                break
    return [group]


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
    memory.update(level=level, accuracy=group.accuracy)
    return [group]
