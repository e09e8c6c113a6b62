"""HINT-SD (arXiv 2605.17873): a teacher corrects the turns at which an episode failed, and only those are taught."""

import re
import textwrap

from hintrl.keys import MOST_AT_ONCE
from hintrl.messages import Episode
from hintrl.methods.declarations import method
from hintrl.methods.requests import Ask, Context, Sample, Steps, admitted
from hintrl.records import Problem, Prompt, Rollout
from hintrl.support.options import option
from hintrl.teaching import wording
from hintrl.text.templates import cut_middle, fill

OWN_WORDS_CHARS = 1000  # room in a message for its template
_CORRECTION = re.compile(r"^[\W\d]*turn (\d{1,4})[*_ ]*[:.)\-–—][*_]*\s*(\S.*)", re.IGNORECASE | re.MULTILINE)


@method(
    needs=["teacher"],  # the paper's is a copy of the student, which is nearly teacher.model=policy
    loss={
        "function": "hintrl.rl.variants:sdpo",
        "teacher": "average",
        "teacher_rate": 0.001,
        "divergence": "reverse",
        "divergence_top_k": 100,
        "gap_weight_cap": 2.0,
    },
    corrections=option(3, above=0, at_most=MOST_AT_ONCE),  # the most turns of one failure that are taught
    correct_template=wording.CORRECT_TURNS,
)
def hint_sd(problem: Problem, context: Context) -> Steps:
    """Each corrected turn is taught under the episode before it, and then its correction. Rewards train nothing."""
    group = yield Sample(Prompt(problem))
    failures = [rollout for rollout in group.rollouts if rollout.judged and not rollout.correct]
    replies = yield [Ask(_message(failure, context), label="corrections", shorten=True) for failure in failures]

    taught = []
    for failure, reply in zip(failures, replies, strict=True):
        found = parse_corrections(reply, failure.episode.turns if failure.episode else 1)
        context.log("parse_rate", bool(found))
        for index in sorted(found)[: context.options.corrections]:
            turn = failure.turn(index)
            told = turn.trained_under.with_hint(found[index])
            if (yield from admitted(turn.as_read(told), context)):
                taught.append(turn.taught_under(told).with_advantages(0))
    return [group.with_rollouts(taught)] if taught else []


def parse_corrections(reply: str, turns: int) -> dict[int, str]:
    """Each correction in a reply, by its turn from 0. A rollout of one turn takes a reply that names none, whole."""
    named = {int(number) - 1: text.strip() for number, text in _CORRECTION.findall(reply)}
    if not named and turns == 1 and reply:
        return {0: reply}
    return {index: text for index, text in named.items() if 0 <= index < turns}


def _message(failure: Rollout, context: Context) -> str:
    """What the teacher reads. Each turn is cut in the middle, to its share of the teacher's context."""
    problem = failure.as_read(failure.sampled_under).problem
    turns = [failure.text]
    if failure.episode:
        turns = [Episode(messages=(said, *answers)).as_text() for said, answers in failure.episode.by_turn()]
    room = context.message_chars - len(problem.asked) - len(failure.feedback) - OWN_WORDS_CHARS
    shown = [textwrap.indent(cut_middle(turn, max(room // len(turns), 40)), "    ") for turn in turns]
    return fill(
        context.options.correct_template,
        question=problem.asked,
        answer=problem.answer,
        text=failure.text,
        turns="\n".join(f"Turn {number}\n{turn}" for number, turn in enumerate(shown, 1)),
        feedback=failure.feedback or "none",
        most=context.options.corrections,
    )
