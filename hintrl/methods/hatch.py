"""HATCH (arXiv 2609.34975): one model solves and writes hints, and both are trained. The reward is HiLL's."""

import math
from collections.abc import Sequence
from statistics import fmean
from types import SimpleNamespace

from hintrl.keys import MOST_AT_ONCE
from hintrl.methods.declarations import method
from hintrl.methods.requests import Asking, Context, Sample, Score, Steps, Write, admitted
from hintrl.records import Ending, Group, Problem, Prompt, Rollout, chance_of_mixed
from hintrl.support.options import option
from hintrl.support.plugins import load_function
from hintrl.teaching import wording
from hintrl.text.steps import without_calculator_marks
from hintrl.text.templates import cut_middle, fill

RECENT = "hatch/recent"  # in the run's state: for each of the last problems, how its first group came out
WEIGHT_POWER = 5


def hint_reward(share: float, group_size: int, transfer: float, transfer_scale: float = 0.3) -> float:
    """(1 - s^G - (1 - s)^G) exp(min(d, 0) / 0.3) (HiLL, arXiv 2604.00698).

    The first factor is the chance that the hint gives a mixed group, when a share s of its rollouts is correct. The
    second falls as those successes lean on the hint: d is their mean token log-prob without it, less that with it.
    """
    return chance_of_mixed(share, group_size) * math.exp(min(transfer, 0) / transfer_scale)


def hinted_weight(collapsed: float, mixed: float, kappa: float) -> float:
    """clip(kappa p^5, 0, 1), with p = n / (n + m): hints count for less as groups have a gradient without them."""
    need = collapsed / (collapsed + mixed)
    return min(kappa * need**WEIGHT_POWER, 1.0)


def _needs(options: SimpleNamespace) -> list[str]:
    load_function(options.parser, "method.parser")
    return ["solution"]


@method(
    needs=_needs,
    loss={"function": "hintrl.rl.variants:hatch", "clip_high": 0.28, "aggregation": "token"},
    replies=option(4, at_least=2, at_most=MOST_AT_ONCE),  # a reply's advantage comes from the others
    hint_temperature=option(0.3, above=0),
    max_hint_tokens=option(1024, above=0),
    write_template=wording.TAGGED_HINT,
    parser="hintrl.teaching.parsing:parse_tagged_hint",  # reply -> the hint, or ""
    penalty=option(0.2),  # for a reply whose hint is missing, too long or a leak
    transfer_scale=option(0.3, above=0),
    kappa=option(32.0),  # the weight is 1 for as long as collapsed groups outnumber mixed ones
    window=option(1024, above=0),  # problems in the moving averages
    train_writer=True,  # False: the paper's ablation
)
def hatch(problem: Problem, context: Context) -> Steps:
    options = context.options
    first = yield Sample(Prompt(problem))
    context.run_state.add(RECENT, [_kind_of(first)], keep=options.window)
    if not (first.collapsed and problem.solution):
        return [first]

    solution = cut_middle(without_calculator_marks(problem.solution), context.message_chars // 2)
    message = fill(options.write_template, question=problem.question, solution=solution)
    replies = yield Write(message, options.replies, options.hint_temperature, options.max_hint_tokens, label="hints")
    prompts = yield from _usable_prompts(problem, replies, context)
    groups = yield [Sample(prompt) for prompt in prompts.values()]
    earned = yield from _rewards(groups, context)

    rewards = dict(zip(prompts, earned, strict=True))
    written = [reply.with_reward(rewards.get(place, -options.penalty)) for place, reply in enumerate(replies.rollouts)]
    if not options.train_writer:
        written = [reply.with_advantages(0) for reply in written]

    recent = [*context.run_state.get(RECENT, ()), _kind_of(first)]
    weight = hinted_weight(recent.count("collapsed"), recent.count("mixed"), options.kappa)
    context.log("hinted_weight", weight)
    weighted = [group.with_rollouts(rollout.with_data(weight=weight) for rollout in group.rollouts) for group in groups]
    return [*(weighted or [first]), replies.with_rollouts(written)]


def _kind_of(group: Group) -> str:
    if group.collapsed:
        return "collapsed"
    return "mixed" if group.mixed else "other"


def _usable_prompts(problem: Problem, replies: Group, context: Context) -> Asking[dict[int, Prompt]]:
    """The hinted prompt of each reply whose hint may be shown, by the reply's place in its group."""
    parse = load_function(context.options.parser, "method.parser")
    prompts = {}
    for place, reply in enumerate(replies.rollouts):
        hint = "" if reply.ended_by is Ending.LENGTH else parse(reply.text)
        if hint and (yield from admitted(Prompt(problem, hint), context)):
            prompts[place] = Prompt(problem, hint)
        context.log("usable_rate", place in prompts)
    return prompts


def _rewards(groups: Sequence[Group], context: Context) -> Asking[list[float]]:
    """What each group earns its hint. Only a mixed one earns anything, so only its successes are scored."""
    successes = [[rollout for rollout in group.rollouts if rollout.correct and group.mixed] for group in groups]
    without_hint = iter((yield [Score(one.sampled_under.bare, one) for some in successes for one in some]))
    rewards = []
    for group, its_successes in zip(groups, successes, strict=True):
        transfers = [_transfer(rollout, next(without_hint)) for rollout in its_successes]
        transfer = fmean(transfers) if transfers else 0.0
        rewards.append(hint_reward(group.accuracy, len(group.rollouts), transfer, context.options.transfer_scale))
    return rewards


def _transfer(rollout: Rollout, without_hint: Sequence[float]) -> float:
    """The mean log-prob of its tokens without the hint, less that with it."""
    assert rollout.log_probs is not None
    return fmean(rollout.where_trained(without_hint)) - fmean(rollout.where_trained(rollout.log_probs))
