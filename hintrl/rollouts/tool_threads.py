"""Runs tools and environments beside the sampler, each call under a deadline."""

import asyncio
import functools
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from hintrl.rollouts.waits import OnMainThread, ToolWork
from hintrl.support.deadline import Overdue, deadline

Work = Callable[[], Any]


class Dispatcher:
    """Starts the work of `concurrency` episodes at once. At 0, they take turns on the main thread."""

    def __init__(self, concurrency: int) -> None:
        self.uses_main_thread = not concurrency
        self._places = threading.Semaphore(concurrency)

    def start(self, work: Work) -> ToolWork:
        if self.uses_main_thread:
            return ToolWork(OnMainThread(_do_each, work))
        future: Future = Future()

        def when_there_is_a_place() -> None:
            with self._places:
                _settle(future, work)

        _start_thread(when_there_is_a_place)
        return ToolWork(future)


class EpisodeThread:
    """Makes all the calls of one episode on one thread, since a database's connection, for one, demands that."""

    def __init__(self, seconds: float, uses_main_thread: bool) -> None:
        self._seconds = seconds
        self._uses_main_thread = uses_main_thread
        self._queue: queue.SimpleQueue[tuple[Future, Work] | None] | None = None

    def call(self, work: Work) -> Any:
        """What the work gives, awaited if it is async. Raises its error, or Overdue."""
        if self._uses_main_thread:
            with deadline(self._seconds):
                result = work()
        else:
            result = self._on_own_thread(work)
        if not inspect.isawaitable(result):
            return result
        outcome = self._within_deadline(asyncio.run_coroutine_threadsafe(_awaited(result), _loop()))
        if isinstance(outcome, SystemExit):
            raise outcome
        return outcome

    def close(self) -> None:
        if self._queue:
            self._queue.put(None)
        self._queue = None

    def _on_own_thread(self, work: Work) -> Any:
        if not self._queue:
            self._queue = queue.SimpleQueue()
            _start_thread(functools.partial(_serve, self._queue))
        future: Future = Future()
        self._queue.put((future, work))
        try:
            return self._within_deadline(future)
        except Overdue:
            self.close()  # a thread cannot be killed, so it is left behind, and the next call gets another
            raise

    def _within_deadline(self, future: Future) -> Any:
        if not futures.wait([future], self._seconds).done:
            future.cancel()
            raise Overdue
        return future.result()


def _do_each(works: Sequence[Work]) -> list[Any]:
    return [work() for work in works]


def _serve(works: queue.SimpleQueue[tuple[Future, Work] | None]) -> None:
    for future, work in iter(works.get, None):
        _settle(future, work)


def _settle(future: Future, work: Work) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except SystemExit as error:  # it would end the event loop
        return error


_LOOP_LOCK = threading.Lock()


def _loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a semaphore or a client is bound to the loop that first used it."""
    with _LOOP_LOCK:
        return _running_loop()


@functools.cache
def _running_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    _start_thread(loop.run_forever)
    return loop


def _start_thread(target: Work) -> None:
    """A daemon, so that a tool which hangs cannot keep the process from ending."""
    threading.Thread(target=target, name="hintrl-tool", daemon=True).start()
