"""A method as it runs on one problem: what it asks for next, and the mistakes that it can make."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from hintrl.errors import HintRLError
from hintrl.methods.requests import Context, FindLeak, Method, Request, Steps
from hintrl.records import Group, Problem, Rollout
from hintrl.rollouts.visit import Visit
from hintrl.support.plugins import users_code
from hintrl.support.seeding import derive_seed


class Caller:
    """Steps one method's generator.

    Put a reply to each of `next_requests` in `replies`, by its index, before asking for more.
    """

    def __init__(self, method: Method, visit: Visit, max_requests: int) -> None:
        with users_code("The method"):
            self._steps = method(visit.problem, visit.context)
        if not isinstance(self._steps, Generator):
            raise HintRLError("A method must be a generator: it yields requests and returns a list of groups.")
        self.visit = visit
        self.replies: dict[int, Any] = {}
        self.is_done = False
        self._max_requests = max_requests
        self._requests: list[Request] = []
        self._asked = 0  # requests so far. An empty list counts as one
        self._wants_list = False
        self._has_returned = False  # the method has, and its groups are being checked

    @property
    def has_all_replies(self) -> bool:
        return len(self.replies) == len(self._requests)

    def seed_of(self, index: int) -> int:
        return derive_seed(self.visit.seed, len(self.visit.exchanges) + index)

    def next_requests(self) -> list[Request]:
        """What the method asks for, once it has its replies. If it returns, none, and its visit has its groups."""
        replies = [self.replies[index] for index in range(len(self._requests))]
        self.visit.exchanges += zip(self._requests, replies, strict=True)
        self.replies = {}
        with users_code("The method"):
            returned = self._run(replies if self._wants_list else next(iter(replies), None))
        if not self.is_done:
            return self._requests
        groups = _checked_groups(returned)
        if self.visit.context.drops_leaks and not self._has_returned:
            self._has_returned = True
            self._steps = _without_leaks(groups, self.visit)
            self.is_done = False
            groups = self._run(None) or []
        self.visit.groups += groups
        return self._requests

    def _run(self, reply: Any) -> Any:
        """Runs the method until it asks for something, or else gives what it returned."""
        self._requests = []
        try:
            while not self._requests:
                asked: Any = self._steps.send(reply)
                self._wants_list = isinstance(asked, list | tuple)
                self._requests = list(asked) if self._wants_list else [asked]
                self._asked += len(self._requests) or 1
                self._check(self._requests)
                reply = []  # to an empty list
        except StopIteration as done:
            self.is_done = True
            return done.value

    def _check(self, requests: Sequence[Any]) -> None:
        strays = [request for request in requests if not isinstance(request, Request)]
        if strays:
            found = type(strays[0]).__name__
            fault = f"must yield Sample, Grade, Ask, Write, Score, FindLeak or a list of them, not {found}."
        elif self._asked > self._max_requests:
            fault = (
                f"made more than {self._max_requests:,} requests for problem {self.visit.problem.id}. "
                "If its loop does end, raise rollout.max_requests."
            )
        else:
            return
        frame = self._steps.gi_frame  # type: ignore[attr-defined]
        raise HintRLError(f"The method, at {frame.f_code.co_filename}, line {frame.f_lineno}, {fault}")


def ask_once(request: Request, problem: Problem, context: Context) -> Steps:
    """A method that makes one request, and trains on nothing."""
    yield request
    return []


def _without_leaks(groups: list[Group], visit: Visit) -> Steps:
    """The groups, with no rollout taught or trained under a hint that leaks. Sampling has checked its own hints."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    prompts = [rollout.guide_prompt for rollout in rollouts]
    prompts += [rollout.trained_under for rollout in rollouts if rollout.trained_under != rollout.sampled_under]
    hints = list(dict.fromkeys(hint for prompt in prompts if prompt for hint in prompt.hints))
    reasons = {hint: visit.leaks.get((hint, visit.problem.answer)) for hint in hints}
    unchecked = [hint for hint in hints if reasons[hint] is None]
    if unchecked:
        reasons.update(zip(unchecked, (yield [FindLeak(hint) for hint in unchecked]), strict=True))
    leaking = {hint for hint in hints if reasons[hint]}
    if not leaking:
        return groups
    visit.context.tally.add("hints/dropped", len(leaking))

    def withheld(rollout: Rollout) -> Rollout:
        if rollout.guide_prompt and leaking.intersection(rollout.guide_prompt.hints):
            rollout = replace(rollout, guide_prompt=None)
        if leaking.intersection(rollout.trained_under.hints):
            as_sampled = replace(rollout.trained_under.without_hints(), hint=rollout.sampled_under.hint)
            rollout = replace(rollout, trained_under=as_sampled)
        return rollout

    return [group.with_rollouts(map(withheld, group.rollouts)) for group in groups]


def _checked_groups(returned: Any) -> list[Group]:
    if not isinstance(returned, list | tuple) or not all(isinstance(group, Group) for group in returned):
        raise HintRLError(
            f"A method must return a list of groups, such as [group] or [], not {type(returned).__name__}."
        )
    return list(returned)
