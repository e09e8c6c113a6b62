"""Drives many methods at once, so that their requests share the sampler.

Time here is counted in decode chunks. A verdict is taken up a fixed number of chunks after it was
asked for, however soon it is ready. So grading runs beside sampling, and yet the sampler always gets
the same jobs in the same order.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from hintrl.errors import HintRLError
from hintrl.methods.interface import Method, Request, Steps
from hintrl.records import Group
from hintrl.rollouts.episode import Episode
from hintrl.rollouts.services import Service, Services
from hintrl.sampling.sampler import Job, Sampler
from hintrl.seeding import derive_seed

GRADING_CHUNKS = 1


@dataclass(eq=False)
class _Caller:
    """A running method, and the requests that it is waiting on."""

    episode: Episode
    steps: Steps
    requests: list[Request] = field(default_factory=list)
    replies: dict[int, Any] = field(default_factory=dict)
    wants_list: bool = False


@dataclass(eq=False)
class _Task:
    caller: _Caller
    index: int
    service: Service


class Scheduler:
    """Runs one batch of episodes. `on_chunk` is called between decode chunks, and may raise to stop."""

    def __init__(
        self,
        sampler: Sampler,
        services: Services,
        on_chunk: Callable[[], None] = lambda: None,
        on_done: Callable[[Episode], None] = lambda episode: None,
    ) -> None:
        self._sampler, self._services, self._on_chunk, self._on_done = sampler, services, on_chunk, on_done
        self._clock = 0
        self._ready: deque[tuple[_Task, Any]] = deque()
        self._decoding: dict[Job, _Task] = {}
        self._grading: deque[tuple[int, Future, _Task]] = deque()

    def run(self, method: Method, episodes: Sequence[Episode]) -> None:
        """Fills in each episode's exchanges and groups."""
        try:
            for episode in episodes:
                steps = method(episode.problem, episode.context)
                if not isinstance(steps, Generator):
                    raise HintRLError("A method must be a generator: it yields requests and returns a list of groups.")
                self._resume_method(_Caller(episode, steps), None)
            while self._ready or self._grading or self._sampler.busy:
                self._advance()
        finally:
            self._sampler.clear()

    def _advance(self) -> None:
        if self._ready:
            self._resume_service(*self._ready.popleft())
        elif self._grading and self._grading[0][0] <= self._clock:
            _, verdicts, task = self._grading.popleft()
            self._ready.append((task, verdicts.result()))
        else:
            self._on_chunk()
            self._clock += 1
            if self._sampler.busy:
                self._ready += [(self._decoding.pop(job), completions) for job, completions in self._sampler.advance()]

    def _resume_service(self, task: _Task, value: Any) -> None:
        try:
            wait = task.service.send(value)
        except StopIteration as done:
            self._deliver(task, done.value)
            return
        if isinstance(wait, Job):
            self._decoding[wait] = task
            self._sampler.submit(wait)
        else:
            self._grading.append((self._clock + GRADING_CHUNKS, wait, task))

    def _deliver(self, task: _Task, reply: Any) -> None:
        caller = task.caller
        caller.replies[task.index] = reply
        if len(caller.replies) == len(caller.requests):
            replies = [caller.replies[index] for index in range(len(caller.requests))]
            caller.episode.exchanges += zip(caller.requests, replies, strict=True)
            self._resume_method(caller, replies if caller.wants_list else replies[0])

    def _resume_method(self, caller: _Caller, reply: Any) -> None:
        episode = caller.episode
        try:
            asked = caller.steps.send(reply)
            while isinstance(asked, list | tuple) and not asked:
                asked = caller.steps.send([])
        except StopIteration as done:
            episode.groups = _checked_groups(done.value)
            self._on_done(episode)
            return
        caller.wants_list = isinstance(asked, list | tuple)
        caller.requests, caller.replies = list(asked) if isinstance(asked, list | tuple) else [asked], {}  # type: ignore[list-item]
        for index, request in enumerate(caller.requests):
            seed = derive_seed(episode.seed, len(episode.exchanges) + index)
            self._ready.append((_Task(caller, index, self._services.serve(request, episode, seed)), None))


def _checked_groups(returned: Any) -> list[Group]:
    if not isinstance(returned, list | tuple) or not all(isinstance(group, Group) for group in returned):
        raise HintRLError(
            f"A method must return a list of groups, such as [group] or [], not {type(returned).__name__}."
        )
    return list(returned)
