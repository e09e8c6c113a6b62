"""MENTOR (Yue et al., arXiv 2610.13594): a teacher reads a group's failures, and writes a hint against them."""

from types import SimpleNamespace

from hintrl.errors import HintRLError
from hintrl.keys import MOST_AT_ONCE
from hintrl.methods.declarations import method
from hintrl.methods.requests import Ask, Asking, Context, FindLeak, Sample, Steps
from hintrl.records import Group, Problem, Prompt
from hintrl.support.options import option
from hintrl.teaching import wording
from hintrl.teaching.parsing import after_heading, parse_plain_hint
from hintrl.text.templates import cut_middle, fill

OWN_WORDS_CHARS = 1500  # room in a message for its template and the diagnosis
HIGH = "HIGH"
LOW = "LOW"
NO_DIAGNOSIS = "(work it out from the attempts)"


def _needs(options: SimpleNamespace) -> list[str]:
    if not (options.attribution or options.generation):
        raise HintRLError("method.attribution or method.generation must be True.")
    return ["teacher"]


@method(
    needs=_needs,
    prompt={"hint_position": "before"},
    attribution=True,  # False: the hint is written from the failures alone
    generation=True,  # False: the diagnosis is the hint
    judgment=True,  # False: the first draft is used, with no judgment and no repair
    repairs=option(2, at_most=MOST_AT_ONCE),
    max_hint_words=option(150),
    safe_hint=wording.SAFE_HINT,
    failure_template=wording.FAILURE,
    diagnose_template=wording.DIAGNOSE,
    draft_template=wording.DRAFT,
    judge_template=wording.JUDGE,
    repair_template=wording.REPAIR,
)
def mentor(problem: Problem, context: Context) -> Steps:
    bare = Prompt(problem)
    group = yield Sample(bare)
    if group.collapsed:
        hint = yield from write_hint(problem, group, context)
        context.log("fallback", not hint)
        group = yield Sample(bare.with_hint(hint or context.options.safe_hint), label="written" if hint else "fallback")
    return [group]


def write_hint(problem: Problem, group: Group, context: Context) -> Asking[str]:
    """Attribution, generation, judgment and repair. Empty if the teacher fails or no draft passes."""
    options = context.options
    known = {
        "question": problem.question,
        "answer": problem.answer or "(judged by tests)",
        "failures": _failures(problem, group, context),
        "diagnosis": NO_DIAGNOSIS,
    }
    hint = ""
    if options.attribution:
        reply = yield Ask(fill(options.diagnose_template, **known), label="diagnosis", shorten=True)
        if not reply:
            return ""
        # The teacher's own solution comes before the heading, and goes no further.
        hint = after_heading(reply, wording.MISTAKE) if wording.MISTAKE in options.diagnose_template else reply
        context.log("diagnosed", bool(hint))
        known["diagnosis"] = hint or NO_DIAGNOSIS
    if options.generation:
        hint = yield from _ask_for_hint(fill(options.draft_template, **known), "draft")
    if not options.judgment:
        return hint

    for repairs_left in reversed(range(options.repairs + 1)):
        if not hint:
            break
        reason = yield FindLeak(hint)
        if not reason and (len(hint.split()) > options.max_hint_words or not context.fits(Prompt(problem, hint))):
            reason = "it is too long"
        if not reason:
            message = fill(options.judge_template, hint=hint, **known)
            if not (verdict := (yield Ask(message, 0.0, label="verdict", choices=(HIGH, LOW), shorten=True))):
                break
            if not verdict.startswith(HIGH):
                reason = verdict.removeprefix(LOW).strip(" *.:,-\n") or "it was rated LOW"
        context.log("rated_high", not reason)
        if not reason:
            return hint
        if repairs_left:
            message = fill(options.repair_template, hint=hint, reason=reason, **known)
            hint = yield from _ask_for_hint(message, "repair")
    return ""


def _ask_for_hint(message: str, label: str) -> Asking[str]:
    reply = yield Ask(message, label=label, shorten=True)
    return parse_plain_hint(reply)


def _failures(problem: Problem, group: Group, context: Context) -> str:
    """CASF: every failed rollout, each cut in the middle to its share of the teacher's context."""
    failed = [rollout for rollout in group.rollouts if rollout.judged]
    share = max((context.message_chars - len(problem.question) - OWN_WORDS_CHARS) // len(failed), 40)
    return "\n\n".join(
        fill(context.options.failure_template, number=number, text=cut_middle(rollout.text, share))
        for number, rollout in enumerate(failed, 1)
    )
