"""Drives many methods at once, so that their requests share the samplers.

A sampler always gets the same jobs in the same order, however long anything else takes:

- Time is counted in decode chunks. A verdict is taken up a fixed number of chunks after it was asked for.
- A task that calls a teacher *drifts*: it goes on whenever its replies arrive, through any further calls, while
  the others are sampled. Its next job is held until nothing else can move, and held jobs start in problem order.
"""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hintrl.errors import HintRLError
from hintrl.methods.interface import Method, Request, Steps
from hintrl.records import Group
from hintrl.rollouts.episode import Episode
from hintrl.rollouts.waits import Call, Decode, Service, Together
from hintrl.seeding import derive_seed

if TYPE_CHECKING:
    from hintrl.sampling.sampler import Job, Sampler

GRADING_CHUNKS = 1
PATIENCE_SECONDS = 0.2  # while only teachers are busy, how often a request to stop is heard


@dataclass(eq=False)
class _Caller:
    """A running method, and the requests that it is waiting on."""

    number: int
    episode: Episode
    steps: Steps
    requests: list[Request] = field(default_factory=list)
    replies: dict[int, Any] = field(default_factory=dict)
    wants_list: bool = False
    drifting: bool = False


@dataclass(eq=False)
class _Task:
    caller: _Caller
    index: int
    service: Service[Any]
    drifting: bool


class Scheduler:
    """Runs one batch of episodes. `on_chunk` is called between decode chunks, and may raise to stop."""

    def __init__(
        self,
        serve: Callable[[Request, Episode, int], Service[Any]],
        on_chunk: Callable[[], None] = lambda: None,
        on_done: Callable[[Episode], object] = lambda episode: None,
    ) -> None:
        self._serve, self._on_chunk, self._on_done = serve, on_chunk, on_done
        self._clock = 0
        self._ready: deque[tuple[_Task, Any]] = deque()
        self._samplers: deque[Sampler] = deque()  # the busy ones. The first runs until it is dry, in one cache
        self._decoding: dict[Job, _Task] = {}
        self._grading: deque[tuple[int, Future, _Task]] = deque()
        self._together: dict[Callable[..., Any], list[tuple[_Task, Any]]] = {}
        self._adrift: dict[_Task, Future] = {}
        self._arrived: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._held: list[tuple[_Task, Decode]] = []

    def run(self, method: Method, episodes: Sequence[Episode]) -> None:
        """Fills in each episode's exchanges and groups."""
        try:
            for number, episode in enumerate(episodes):
                steps = method(episode.problem, episode.context)
                if not isinstance(steps, Generator):
                    raise HintRLError("A method must be a generator: it yields requests and returns a list of groups.")
                self._resume_method(_Caller(number, episode, steps), None)
            while self._ready or self._grading or self._together or self._samplers or self._adrift or self._held:
                self._advance()
        finally:
            for sampler in self._samplers:
                sampler.clear()

    def _advance(self) -> None:
        if self._ready:
            self._resume_service(*self._ready.popleft())
        elif not self._arrived.empty():
            self._take_up(self._arrived.get())
        elif self._grading and self._grading[0][0] <= self._clock:
            _, verdicts, task = self._grading.popleft()
            self._ready.append((task, verdicts.result()))
        elif self._together:
            function, waiting = self._together.popitem()
            tasks, items = zip(*waiting, strict=True)
            self._ready += zip(tasks, function(items), strict=True)
        elif self._samplers or self._grading:
            self._tick()
        elif self._adrift:
            try:
                self._take_up(self._arrived.get(timeout=PATIENCE_SECONDS))
            except queue.Empty:
                self._on_chunk()
        else:
            for task, wait in sorted(self._held, key=lambda held: (held[0].caller.number, held[0].index)):
                task.drifting = False
                self._decode(task, wait)
            self._held = []

    def _tick(self) -> None:
        self._on_chunk()
        self._clock += 1
        if self._samplers:
            self._ready += [(self._decoding.pop(job), completions) for job, completions in self._samplers[0].advance()]
            if not self._samplers[0].busy:
                self._samplers.popleft()

    def _take_up(self, task: _Task) -> None:
        self._ready.append((task, self._adrift.pop(task).result()))

    def _decode(self, task: _Task, wait: Decode) -> None:
        self._decoding[wait.job] = task
        wait.sampler.submit(wait.job)
        if wait.sampler not in self._samplers:
            self._samplers.append(wait.sampler)

    def _resume_service(self, task: _Task, value: Any) -> None:
        try:
            wait = task.service.send(value)
        except StopIteration as done:
            self._deliver(task, done.value)
            return
        if isinstance(wait, Decode):
            self._held.append((task, wait)) if task.drifting else self._decode(task, wait)
        elif isinstance(wait, Together):
            self._together.setdefault(wait.function, []).append((task, wait.item))
        elif isinstance(wait, Call) or task.drifting:
            task.drifting = True
            self._adrift[task] = wait.future if isinstance(wait, Call) else wait
            self._adrift[task].add_done_callback(lambda _: self._arrived.put(task))
        else:
            self._grading.append((self._clock + GRADING_CHUNKS, wait, task))

    def _deliver(self, task: _Task, reply: Any) -> None:
        caller = task.caller
        caller.replies[task.index] = reply
        caller.drifting |= task.drifting
        if len(caller.replies) == len(caller.requests):
            replies = [caller.replies[index] for index in range(len(caller.requests))]
            caller.episode.exchanges += zip(caller.requests, replies, strict=True)
            self._resume_method(caller, replies if caller.wants_list else replies[0])

    def _resume_method(self, caller: _Caller, reply: Any) -> None:
        episode = caller.episode
        try:
            asked: Any = caller.steps.send(reply)
            while isinstance(asked, list | tuple) and not asked:
                asked = caller.steps.send([])
        except StopIteration as done:
            episode.groups = _checked_groups(done.value)
            self._on_done(episode)
            return
        caller.wants_list = isinstance(asked, list | tuple)
        caller.requests, caller.replies = list(asked) if caller.wants_list else [asked], {}
        drifting, caller.drifting = caller.drifting, False
        for index, request in enumerate(caller.requests):
            seed = derive_seed(episode.seed, len(episode.exchanges) + index)
            self._ready.append((_Task(caller, index, self._serve(request, episode, seed), drifting), None))


def _checked_groups(returned: Any) -> list[Group]:
    if not isinstance(returned, list | tuple) or not all(isinstance(group, Group) for group in returned):
        raise HintRLError(
            f"A method must return a list of groups, such as [group] or [], not {type(returned).__name__}."
        )
    return list(returned)
