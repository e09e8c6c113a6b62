"""Drives many methods at once, so that their requests share the samplers.

A sampler always gets the same jobs in the same order, however long anything else takes:

- Time is counted in decode chunks. A verdict is taken up a fixed number of chunks after it was asked for.
- A problem that calls a teacher *drifts*: it goes on whenever its replies arrive, through any further calls, while the
  others are sampled. Its next job joins them a fixed number of chunks after its first call, or when nothing else can
  move. If its teacher is not done by then, everything waits.
"""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hintrl.errors import HintRLError
from hintrl.interface.episode import Episode
from hintrl.interface.method import Method, Request, Steps
from hintrl.interface.waits import Call, Decode, Service, Together
from hintrl.records import Group
from hintrl.support.plugins import users_code
from hintrl.support.seeding import derive_seed

if TYPE_CHECKING:
    from hintrl.sampling.jobs import Job
    from hintrl.sampling.sampler import Sampler

GRADING_CHUNKS = 1
PATIENCE_SECONDS = 0.2  # while only teachers are busy, how often a request to stop is heard


@dataclass(eq=False)
class _Caller:
    """A running method, and the requests that it is waiting on."""

    episode: Episode
    steps: Steps
    requests: list[Request] = field(default_factory=list)
    replies: dict[int, Any] = field(default_factory=dict)
    asked: int = 0  # requests so far. An empty list counts as one
    wants_list: bool = False
    done: bool = False


@dataclass(eq=False)
class _Task:
    caller: _Caller
    index: int
    service: Service[Any]


@dataclass
class _Drift:
    ends_at: int  # on the clock
    awaited: int = 0  # replies that have not arrived
    held: list[tuple[_Task, Decode]] = field(default_factory=list)


class Scheduler:
    """`start` episodes at any time, and `finish` some of them. The others stay where they are until the next call."""

    def __init__(
        self,
        serve: Callable[[Request, Episode, int], Service[Any]],
        max_requests: int,
        drift_chunks: int = 0,
        on_done: Callable[[Episode], object] = lambda episode: None,
    ) -> None:
        self._serve, self._drift_chunks, self._on_done = serve, drift_chunks, on_done
        self._max_requests, self._clock = max_requests, 0
        self._open: set[Episode] = set()
        self._ready: deque[tuple[_Task, Any]] = deque()
        self._samplers: list[Sampler] = []  # the busy ones
        self._decoding: dict[Job, _Task] = {}
        self._grading: deque[tuple[int, Future, _Task]] = deque()
        self._together: dict[Callable[..., Any], list[tuple[_Task, Any]]] = {}
        self._drifts: dict[_Caller, _Drift] = {}
        self._arrived: queue.SimpleQueue[tuple[_Task, Future]] = queue.SimpleQueue()

    def run(self, method: Method, episodes: Sequence[Episode]) -> None:
        self.start(method, episodes)
        self.finish(episodes)

    def start(self, method: Method, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            with users_code("The method"):
                steps = method(episode.problem, episode.context)
            if not isinstance(steps, Generator):
                raise HintRLError("A method must be a generator: it yields requests and returns a list of groups.")
            self._open.add(episode)
            self._resume_method(_Caller(episode, steps), None)

    def finish(self, episodes: Sequence[Episode], on_chunk: Callable[[], None] = lambda: None) -> None:
        """Fills in their exchanges and groups. `on_chunk` is called between decode chunks, and may raise to stop."""
        try:
            for episode in episodes:
                while episode in self._open:
                    self._advance(on_chunk)
        except BaseException:
            for sampler in self._samplers:
                sampler.clear()
            raise

    def _advance(self, on_chunk: Callable[[], None]) -> None:
        if self._ready:
            self._resume_service(*self._ready.popleft())
        elif not self._arrived.empty():
            self._take_up(*self._arrived.get())
        elif self._grading and self._grading[0][0] <= self._clock:
            _, verdicts, task = self._grading.popleft()
            self._ready.append((task, verdicts.result()))
        elif self._together:
            function, waiting = self._together.popitem()
            tasks, items = zip(*waiting, strict=True)
            self._ready += zip(tasks, function(items), strict=True)
        elif not (due := self._due_to_rejoin()):
            on_chunk()
            self._tick()
        elif not any(self._drifts[caller].awaited for caller in due):
            self._rejoin(due)
        else:
            try:
                self._take_up(*self._arrived.get(timeout=PATIENCE_SECONDS))
            except queue.Empty:
                on_chunk()

    def _tick(self) -> None:
        self._clock += 1
        for sampler in self._samplers:
            self._ready += [(self._decoding.pop(job), completions) for job, completions in sampler.advance()]
        self._samplers = [sampler for sampler in self._samplers if sampler.busy]

    def _due_to_rejoin(self) -> list[_Caller]:
        idle = not self._samplers and not self._grading
        return [caller for caller, drift in self._drifts.items() if idle or drift.ends_at <= self._clock]

    def _rejoin(self, callers: Sequence[_Caller]) -> None:
        for caller in callers:
            for task, wait in sorted(self._drifts.pop(caller).held, key=lambda held: held[0].index):
                self._decode(task, wait)
            if caller.done:
                self._open.remove(caller.episode)

    def _take_up(self, task: _Task, future: Future) -> None:
        self._drifts[task.caller].awaited -= 1
        self._ready.append((task, future.result()))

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
        if isinstance(wait, Call):
            self._drifts.setdefault(task.caller, _Drift(self._clock + self._drift_chunks))
            wait = wait.future
        drift = self._drifts.get(task.caller)
        if isinstance(wait, Together):
            self._together.setdefault(wait.function, []).append((task, wait.item))
        elif isinstance(wait, Decode):
            drift.held.append((task, wait)) if drift else self._decode(task, wait)
        elif drift:
            drift.awaited += 1
            wait.add_done_callback(lambda future: self._arrived.put((task, future)))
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
        with users_code("The method"):
            asked, returned = self._next_requests(caller, reply)
        if asked is None:
            episode.groups += _checked_groups(returned)
            caller.done = True
            if caller not in self._drifts:  # else the moment at which its step ends would depend on the teacher's speed
                self._open.remove(episode)
            self._on_done(episode)
            return
        caller.wants_list = isinstance(asked, list | tuple)
        caller.requests, caller.replies = list(asked) if caller.wants_list else [asked], {}
        for index, request in enumerate(caller.requests):
            seed = derive_seed(episode.seed, len(episode.exchanges) + index)
            self._ready.append((_Task(caller, index, self._serve(request, episode, seed)), None))

    def _next_requests(self, caller: _Caller, reply: Any) -> tuple[Any, Any]:
        """What the method asks next, or None and what it returned."""
        try:
            while True:
                asked: Any = caller.steps.send(reply)
                requests = asked if isinstance(asked, list | tuple) else [asked]
                caller.asked += len(requests) or 1
                if fault := self._fault(caller, requests):
                    frame = caller.steps.gi_frame  # type: ignore[attr-defined]
                    raise HintRLError(f"The method, at {frame.f_code.co_filename}, line {frame.f_lineno}, {fault}")
                if requests:
                    return asked, None
                reply = []
        except StopIteration as done:
            return None, done.value

    def _fault(self, caller: _Caller, requests: Sequence[Any]) -> str:
        if strays := [type(request).__name__ for request in requests if not isinstance(request, Request)]:
            return f"must yield Sample, Grade, Ask, FindLeak or a list of them, not {strays[0]}."
        if caller.asked > self._max_requests:
            return (
                f"made more than {self._max_requests:,} requests for problem {caller.episode.problem.id}. "
                "If its loop does end, raise rollout.max_requests."
            )
        return ""


def _checked_groups(returned: Any) -> list[Group]:
    if not isinstance(returned, list | tuple) or not all(isinstance(group, Group) for group in returned):
        raise HintRLError(
            f"A method must return a list of groups, such as [group] or [], not {type(returned).__name__}."
        )
    return list(returned)
