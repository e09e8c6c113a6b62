"""The probe's experiment on one problem: a method, and then the same method with its hints blanked."""

import copy
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from hintrl.errors import HintRLError
from hintrl.methods.requests import Ask, Asking, Context, FindLeak, Method, Request, Sample, Steps, Write, refusal
from hintrl.records import Group, Problem, Prompt
from hintrl.rollouts.visit import fate_of
from hintrl.support.tally import Tally

Exchanges = list[tuple[Request, Any]]
BLANKED = "blanked"  # the label of the control's tries


def trial(method: Method, problem: Problem, context: Context, hint_all: bool) -> Steps:
    """Leaves the pass rates in `context.memory`. The control shares the bare rollouts and the teacher's replies."""
    twin = replace(context, rng=copy.copy(context.rng), memory={}, tally=Tally())
    real: Exchanges = []
    first = yield from _relay(_with_fallback(method, problem, context, hint_all), real, None)
    shared = [(request, reply) for request, reply in real if _is_shared(request)]
    control: Exchanges = []

    def blanked(request: Any) -> Asking[Any]:
        for number, (earlier, reply) in enumerate(shared):
            if earlier == request:
                del shared[number]
                return reply
        if _help(request):
            leak = (yield FindLeak(_help(request))) if context.drops_leaks else ""
            # A hint that would be refused is asked for as it is, and so is refused here too.
            if not refusal(request.prompt, leak, context):
                request = replace(request, prompt=Prompt(request.prompt.problem, ""), label=BLANKED)
        return (yield request)

    if first.collapsed:
        yield from _relay(_with_fallback(method, problem, twin, hint_all), control, blanked)
    rates = {"pass_rate": first.accuracy, "hinted_pass_rate": _pass_rate(real), "reroll_pass_rate": _pass_rate(control)}
    context.memory.update(probe=rates, collapsed=first.collapsed, fate=fate_of(_hinted_groups(real)))
    return []


def _with_fallback(method: Method, problem: Problem, context: Context, hint_all: bool) -> Asking[Group]:
    """Samples what the method did not: a bare group, which is returned, and a group with the stored hint."""
    steps = method(problem, context)
    if not isinstance(steps, Generator):
        raise HintRLError("A method must be a generator: it yields requests and returns a list of groups.")
    seen: Exchanges = []
    yield from _relay(steps, seen, None)
    bare = (reply for request, reply in seen if isinstance(request, Sample) and not reply.hinted)
    first = next(bare, None) or (yield Sample(Prompt(problem)))
    tried_a_hint = any(_help(request) for request, _ in seen)
    if problem.hints and (first.collapsed or hint_all) and not tried_a_hint:
        yield Sample(Prompt(problem, problem.hints[0]))
    return first


def _relay(steps: Asking[Any], seen: Exchanges, serve: Callable[[Any], Asking[Any]] | None) -> Asking[Any]:
    """Runs `steps`, and notes its exchanges. Without `serve`, its requests are passed on as they are."""
    reply = None
    while True:
        try:
            asked: Any = steps.send(reply)
        except StopIteration as done:
            return done.value
        is_list = isinstance(asked, list | tuple)
        requests = asked if is_list else [asked]
        if serve and requests:
            replies = []
            for request in requests:
                replies.append((yield from serve(request)))
        else:
            replies = yield requests
        seen += zip(requests, replies, strict=True)
        reply = replies if is_list else replies[0]


def _is_shared(request: Request) -> bool:
    return isinstance(request, Sample | Ask | Write) and not _help(request)


def _help(request: Any) -> str:
    return request.prompt.help if isinstance(request, Sample) else ""


def _hinted_groups(exchanges: Exchanges) -> list[Group]:
    return [group for request, group in exchanges if _help(request) and group.hinted]


def _pass_rate(exchanges: Exchanges) -> float | None:
    rollouts = [rollout for group in _hinted_groups(exchanges) for rollout in group.rollouts]
    return Group(tuple(rollouts)).accuracy if rollouts else None
