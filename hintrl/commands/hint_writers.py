"""What `hintrl hints` runs for each problem. Each leaves its new columns, or its excuse, in `context.memory`."""

from collections.abc import Callable
from typing import Any

from hintrl.methods.declarations import method
from hintrl.methods.requests import Ask, Asking, Context, FindLeak, Grade, Steps
from hintrl.records import TIER_COLUMNS, Problem, Prompt
from hintrl.support.options import option
from hintrl.support.plugins import load_function
from hintrl.teaching import wording
from hintrl.teaching.parsing import LEVEL_KEYS, LEVELS_PARSER, is_hint, json_objects, keys_for, parse_plain_hint
from hintrl.text.steps import without_calculator_marks
from hintrl.text.templates import cut_middle, fill

Columns = dict[str, Any]
OPTIONS: dict[str, Any] = {"repairs": option(2), "rewrite_template": wording.REWRITE}


@method(write_template=wording.META, **OPTIONS)
def meta(problem: Problem, context: Context) -> Steps:
    def parse(reply: str) -> Columns:
        hint = parse_plain_hint(reply)
        return {"abstract_hint": hint} if hint else {}

    return (yield from _write_hints(problem, context, parse, shorten=True))


@method(write_template=wording.LEVELS, parser=LEVELS_PARSER, **OPTIONS)
def levels(problem: Problem, context: Context) -> Steps:
    def parse(reply: str) -> Columns:
        return dict(zip(LEVEL_KEYS, load_function(context.options.parser, "method.parser")(reply) or (), strict=False))

    return (yield from _write_hints(problem, context, parse, keys=keys_for(context.options.parser)))


@method(write_template=wording.SCAFFOLD, **OPTIONS)
def scaffold(problem: Problem, context: Context) -> Steps:
    def parse(reply: str) -> Columns:
        for found in json_objects(reply):
            if all(
                isinstance(items := found.get(t), list) and items and all(map(is_hint, items)) for t in TIER_COLUMNS
            ):
                return {column: found[tier] for tier, column in TIER_COLUMNS.items()}
        return {}

    return (yield from _write_hints(problem, context, parse))


@method(write_template=wording.SOLVE, repairs=option(2), instruction="", code_instruction="")
def solution(problem: Problem, context: Context) -> Steps:
    """Has the teacher solve the problem.

    Each try starts afresh, and none is told the answer, which it could then merely assert.
    """
    options = context.options
    instruction = options.code_instruction if problem.tests else options.instruction
    message = fill(options.write_template, question=problem.question, instruction=instruction)
    for _ in range(options.repairs + 1):
        if not (reply := (yield Ask(message, label="solution"))):
            context.memory["excuse"] = "the teacher gave no usable reply"
        elif (graded := (yield Grade(Prompt(problem), reply))).correct:
            context.memory["columns"] = {"solution": reply}
            break
        else:
            context.memory["excuse"] = f"its solution was graded {graded.outcome}"
    return []


def _write_hints(problem: Problem, context: Context, parse: Callable[[str], Columns], **shape: Any) -> Steps:
    options = context.options
    whole = without_calculator_marks(problem.solution or fill(wording.ANSWER, answer=problem.answer))
    worked = cut_middle(whole, context.message_chars // 2)
    reference = f"\nFor your eyes only, a solution:\n{worked}\n" if problem.solution else ""
    request = message = fill(options.write_template, question=problem.question, solution=worked, reference=reference)
    for _ in range(options.repairs + 1):
        if not (reply := (yield Ask(message, label="hint", **shape))):
            context.memory["excuse"] = "the teacher gave no usable reply"
            continue
        columns = parse(reply)
        context.tally.add("hints/parsed" if columns else "hints/unparsed")
        if not (reason := (yield from _fault(columns))):
            context.memory["columns"] = columns
            break
        context.memory["excuse"] = reason
        message = fill(options.rewrite_template, request=request, reason=reason, reply=reply)
    return []


def _fault(columns: Columns) -> Asking[str]:
    if not columns:
        return "it is not in the format that was asked for"
    # A tier's chunks are shown together, so they are checked together.
    reasons = yield [FindLeak("\n".join(value) if isinstance(value, list) else value) for value in columns.values()]
    return next(filter(None, reasons), "")
