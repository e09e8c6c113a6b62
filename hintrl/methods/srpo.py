"""SRPO's RL stage (Wan et al., arXiv 2506.01713): no hint, but a reward for reflecting and answering again."""

import math
import re
from dataclasses import replace
from types import SimpleNamespace

from hintrl.methods.declarations import method
from hintrl.methods.requests import Context, Grade, Sample, Steps
from hintrl.records import Outcome, Problem, Prompt, Rollout
from hintrl.support.options import option
from hintrl.teaching import wording

_REFLECTION = re.compile(r"<reflection>\s*\S.*?</reflection>", re.DOTALL)


def length_term(total: int, first: int) -> float:
    """exp(-((L - 2n) / (n / 2))^2): highest when the whole is twice the first attempt."""
    return math.exp(-(((total - 2 * first) / (first / 2)) ** 2)) if first else 0.0


def two_attempt_reward(options: SimpleNamespace, whole: Rollout, first: Rollout, second: Rollout) -> float:
    answered = Outcome.NO_ANSWER not in (first.outcome, second.outcome)
    pair = "_".join("right" if attempt.correct else "wrong" for attempt in (first, second))
    length = length_term(len(whole.tokens), len(first.tokens) - 1)  # Grade adds a stop token
    return getattr(options, pair) + options.format_reward * answered + options.length_weight * length


@method(
    needs=["single_turn"],
    instruction=wording.REFLECT,
    format_reward=option(0.5),
    length_weight=option(0.1),
    wrong_right=option(1.0),
    right_right=option(0.75),
    right_wrong=option(0.25),
    wrong_wrong=option(0.0),
    lone_right=option(0.5),
)
def srpo(problem: Problem, context: Context) -> Steps:
    options = context.options
    asked = Prompt(replace(problem, question=problem.question + options.instruction))
    if not context.fits(asked):
        context.tally.add("hints/too_long")
        return []
    group = yield Sample(asked)
    rewarded = []
    for rollout in group.rollouts:
        parts = _REFLECTION.split(rollout.text)
        twice = len(parts) > 1 and bool(parts[-1].strip()) and rollout.outcome is not Outcome.CUT_OFF
        context.log("two_attempts", twice)
        reward = options.lone_right * rollout.correct
        if twice:
            first, second = yield [Grade(asked, parts[0]), Grade(asked, parts[-1])]
            reward = two_attempt_reward(options, rollout, first, second)
        rewarded.append(rollout.with_reward(reward))
    return [group.with_rollouts(rewarded)]
