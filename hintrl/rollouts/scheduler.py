"""Drives many methods at once, so that their requests share the samplers.

A sampler always gets the same jobs in the same order, however long anything else takes. For that, time is counted in
decode chunks, and a result is taken up at a time on that clock, not when it arrives:

- A verdict is taken up a fixed number of chunks after it was asked for, or when nothing else can move. So is a
  tool's result.
- Teacher calls are asynchronous. A problem that makes one goes on whenever its replies arrive, through any further
  calls, while the others are sampled. Its next job joins them a fixed number of chunks after its first call, or when
  nothing else can move.

If a result is not there when its time has come, everything waits for it.
"""

from __future__ import annotations

import bisect
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hintrl.methods.requests import Method, Request
from hintrl.rollouts.caller import Caller
from hintrl.rollouts.visit import Visit
from hintrl.rollouts.waits import JobQueue, OnDevices, OnMainThread, Service, TeacherCall, Together, ToolWork

PATIENCE_SECONDS = 0.2  # while it waits for a teacher, a grader or a tool, how often a request to stop is heard
QUICK_SECONDS = 0.02  # a call on the main thread that ends within this gets no decoding beside it


class Delays(NamedTuple):
    """After how many decode chunks each kind of result is taken up."""

    verdict: int = 1
    teacher: int = 0
    tool: int = 1


@dataclass(eq=False)
class _Task:
    """One request of a method as it is being served, or one of several strands of such a request."""

    caller: Caller
    place: tuple[int, ...]  # the request's index, and then the strand's
    service: Service[Any]
    parent: _Task | None = None
    strands: int = 0  # that it waits for
    returned: dict[int, Any] = field(default_factory=dict)  # by those that have ended


class _Ready(NamedTuple):
    """A task that can go on with `value`."""

    task: _Task
    value: Any
    since: int  # on the clock
    only_asks_for_verdict: bool = False


class _Pending(NamedTuple):
    due: int  # on the clock
    result: Future  # a verdict, or what a tool gave
    task: _Task


@dataclass
class _TeacherWait:
    """A problem that has called a teacher. Its jobs are held until it rejoins the others."""

    ends_at: int  # on the clock
    awaited: int = 0  # replies that have not arrived
    held: list[tuple[_Task, OnDevices]] = field(default_factory=list)


class Scheduler:
    """Runs many visits at once.

    `start` visits at any time, and `finish` some of them. The others stay where they are until the next call.
    """

    def __init__(
        self,
        serve: Callable[[Request, Visit, int], Service[Any]],
        max_requests: int,
        delays: Delays | None = None,
        on_done: Callable[[Visit], object] = lambda visit: None,
    ) -> None:
        self._serve = serve
        self._max_requests = max_requests
        self._delays = delays or Delays()
        self._on_done = on_done
        self._clock = 0
        self._open: set[Visit] = set()
        self._followers: dict[Visit, tuple[Method, Visit]] = {}  # each starts when its key has ended
        self._ready: deque[_Ready] = deque()
        self._queues: list[JobQueue] = []  # the busy ones: samplers, and the one that scores
        self._on_devices: dict[Any, tuple[_Task, OnDevices]] = {}
        self._pending: deque[_Pending] = deque()  # in the order in which they fall due
        self._calls: dict[Callable[..., Any], list[tuple[Any, Future]]] = {}  # to be made on the main thread
        self._teacher_waits: dict[Caller, _TeacherWait] = {}
        self._arrived: queue.SimpleQueue[tuple[_Task, Future]] = queue.SimpleQueue()

    def run(self, method: Method, visits: Sequence[Visit]) -> None:
        self.start(method, visits)
        self.finish(visits)

    def start(self, method: Method, visits: Sequence[Visit]) -> None:
        for visit in visits:
            self._open.add(visit)
            earlier = visit.follows or visit.waits_for
            if earlier and earlier in self._open:
                self._followers[earlier] = method, visit
            else:
                self._begin(method, visit)

    def finish(self, visits: Sequence[Visit], on_chunk: Callable[[], None] = lambda: None) -> None:
        """Fills in their exchanges and groups. `on_chunk` is called between decode chunks, and may raise to stop."""
        try:
            for visit in visits:
                while visit in self._open:
                    self._advance(on_chunk)
        except BaseException:
            for jobs in self._queues:
                jobs.clear()
            raise

    def _advance(self, on_chunk: Callable[[], None]) -> None:
        """Does one thing. The order of these cases is why timing changes no result.

        The clock moves only when all that is due has been taken up. The second and third cases depend on timing, but
        neither gives a sampler a job: those after a teacher's reply are held, and a call's result waits until due.
        """
        if self._ready:
            self._resume_service(self._ready.popleft())
        elif not self._arrived.empty():
            self._take_up_arrival(*self._arrived.get())
        elif self._calls:
            self._call_beside_decoding()
        elif self._result_is_due():
            self._take_up_result(on_chunk)
        elif self._due_to_rejoin():
            self._rejoin_or_wait(on_chunk)
        elif self._queues:
            on_chunk()
            self._decode_chunk()
        else:
            on_chunk()
            self._bring_results_forward()

    def _decode_chunk(self) -> None:
        self._clock += 1
        for jobs in self._queues:
            for job, result in jobs.advance():
                task, wait = self._on_devices.pop(job)
                jobs.count_flops(job, result, task.caller.visit.context.tally)
                self._ready.append(_Ready(task, result, self._clock, wait.is_graded))
        self._queues = [jobs for jobs in self._queues if jobs.busy]

    def _result_is_due(self) -> bool:
        return bool(self._pending) and self._pending[0].due <= self._clock

    def _take_up_result(self, on_chunk: Callable[[], None]) -> None:
        if not futures.wait([self._pending[0].result], PATIENCE_SECONDS).done:
            on_chunk()
            return
        pending = self._pending.popleft()
        self._ready.append(_Ready(pending.task, pending.result.result(), self._clock))

    def _bring_results_forward(self) -> None:
        """Nothing else can move. All fall due at once, so that their retries are decoded together."""
        assert self._pending, "an open visit waits for nothing"
        self._pending = deque(pending._replace(due=self._clock) for pending in self._pending)

    def _call_beside_decoding(self) -> None:
        """Calls a user's function here, where its signals work, while another thread decodes."""
        function, waiting = self._calls.popitem()
        ended = threading.Event()
        with ThreadPoolExecutor(1, thread_name_prefix="hintrl-decoding") as helper:
            decoding = helper.submit(self._decode_until, ended)
            try:
                results = function([item for item, _ in waiting])
            finally:
                ended.set()
        decoding.result()
        for (_, future), result in zip(waiting, results, strict=True):
            future.set_result(result)

    def _decode_until(self, ended: threading.Event) -> None:
        ended.wait(QUICK_SECONDS)
        while not ended.is_set() and self._queues and not self._a_job_may_be_due():
            self._decode_chunk()

    def _a_job_may_be_due(self) -> bool:
        """Whether anything might give a sampler a job before the next chunk."""
        for ready in self._ready:
            if not ready.only_asks_for_verdict or ready.since + self._delays.verdict <= self._clock:
                return True
        return self._result_is_due() or bool(self._due_to_rejoin())

    def _due_to_rejoin(self) -> list[Caller]:
        nothing_else_moves = not self._queues and not self._pending
        return [
            caller
            for caller, waiting in self._teacher_waits.items()
            if nothing_else_moves or waiting.ends_at <= self._clock
        ]

    def _rejoin_or_wait(self, on_chunk: Callable[[], None]) -> None:
        callers = self._due_to_rejoin()
        if not any(self._teacher_waits[caller].awaited for caller in callers):
            for caller in callers:
                self._rejoin(caller)
            return
        try:
            self._take_up_arrival(*self._arrived.get(timeout=PATIENCE_SECONDS))
        except queue.Empty:
            on_chunk()

    def _rejoin(self, caller: Caller) -> None:
        waiting = self._teacher_waits.pop(caller)
        for task, wait in sorted(waiting.held, key=lambda held: held[0].place):
            self._submit(task, wait)
        if caller.is_done:
            self._close(caller.visit)

    def _take_up_arrival(self, task: _Task, future: Future) -> None:
        self._teacher_waits[task.caller].awaited -= 1
        self._ready.append(_Ready(task, future.result(), self._clock))

    def _submit(self, task: _Task, wait: OnDevices) -> None:
        self._on_devices[wait.job] = task, wait
        wait.queue.submit(wait.job)
        if wait.queue not in self._queues:
            self._queues.append(wait.queue)

    def _resume_service(self, ready: _Ready) -> None:
        """Runs a task up to the next thing that it waits for."""
        task = ready.task
        try:
            wait = task.service.send(ready.value)
        except StopIteration as done:
            self._hand_back(task, done.value, ready.since)
            return
        if isinstance(wait, Together):
            self._fork(task, wait.services, ready.since)
            return

        delay = self._delays.verdict
        if isinstance(wait, ToolWork):
            delay = self._delays.tool
            wait = wait.work
        if isinstance(wait, TeacherCall):
            self._teacher_waits.setdefault(task.caller, _TeacherWait(self._clock + self._delays.teacher))
            wait = wait.future
        elif isinstance(wait, OnMainThread):
            future: Future = Future()
            self._calls.setdefault(wait.function, []).append((wait.item, future))
            wait = future

        waiting = self._teacher_waits.get(task.caller)
        if isinstance(wait, OnDevices) and waiting:
            waiting.held.append((task, wait))
        elif isinstance(wait, OnDevices):
            self._submit(task, wait)
        elif waiting:
            waiting.awaited += 1
            wait.add_done_callback(lambda future: self._arrived.put((task, future)))
        else:
            bisect.insort(self._pending, _Pending(ready.since + delay, wait, task), key=lambda pending: pending.due)

    def _fork(self, task: _Task, services: Sequence[Service[Any]], since: int) -> None:
        task.strands = len(services)
        task.returned = {}
        for number, service in enumerate(services):
            strand = _Task(task.caller, (*task.place, number), service, parent=task)
            self._ready.append(_Ready(strand, None, since))

    def _hand_back(self, task: _Task, value: Any, since: int) -> None:
        """Gives what a task returned to the one that forked it, or else to the method."""
        parent = task.parent
        if not parent:
            task.caller.replies[task.place[0]] = value
            if task.caller.has_all_replies:
                self._resume_method(task.caller)
            return
        parent.returned[task.place[-1]] = value
        if len(parent.returned) == parent.strands:
            self._ready.append(_Ready(parent, [parent.returned[n] for n in range(parent.strands)], since))

    def _begin(self, method: Method, visit: Visit) -> None:
        if visit.follows:
            visit.context.memory = visit.follows.memory_as_stored()
            visit.follows = None  # else a chain of visits would keep every step's rollouts alive
        self._resume_method(Caller(method, visit, self._max_requests))

    def _resume_method(self, caller: Caller) -> None:
        for index, request in enumerate(caller.next_requests()):
            service = self._serve(request, caller.visit, caller.seed_of(index))
            self._ready.append(_Ready(_Task(caller, (index,), service), None, self._clock))
        if caller.is_done:
            self._on_done(caller.visit)
            # A visit that called a teacher ends when it rejoins. Else its step's end would depend on timing.
            if caller not in self._teacher_waits:
                self._close(caller.visit)

    def _close(self, visit: Visit) -> None:
        self._open.remove(visit)
        if visit in self._followers:
            self._begin(*self._followers.pop(visit))
