"""The training process's side of a worker: sends it one call at a time, and replaces it if it stops answering."""

import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from typing import Any

from hintrl.errors import HintRLError, first_line
from hintrl.messages import CallOutcome
from hintrl.support import plugins
from hintrl.support.deadline import Stopped
from hintrl.tools.copies import copy_for_worker, libraries_of, users_modules
from hintrl.tools.process import INTERRUPT, Setup
from hintrl.tools.runner import Result, Runner, TaskCode

KILL_SECONDS = 2.0  # that a worker still gets to answer, once its call has been interrupted
START_SECONDS = 600
POLL_SECONDS = 0.2
Work = Callable[[], Any]
_START = "import sys; sys.path[:] = sys.argv[2:]; from hintrl.tools.process import main; main()"
# Tools get no TPU, and share the cores. A library's pool of threads would not survive the fork either.
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class CannotStart(HintRLError):
    """The user's code does not load in another process."""


class ForkServer:
    """A process that forks workers. With `copies` it holds a copy of the user's code, and otherwise they import it."""

    def __init__(self, code: TaskCode, copies: bool) -> None:
        self.by_value = users_modules() if copies else []
        try:
            copied = copy_for_worker(code, self.by_value)
        except Exception as error:  # any class may refuse in its own way
            raise CannotStart(first_line(error)) from error
        libraries = [] if copies else libraries_of([*code.functions.values(), code.make_environment])
        self._lock = threading.Lock()
        self._connection, theirs = Pipe()
        with theirs:
            # Not multiprocessing's own processes: they would run the user's script again.
            self._process = subprocess.Popen(
                [sys.executable, "-uc", _START, str(theirs.fileno()), *map(os.path.abspath, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_ENVIRONMENT},
                start_new_session=True,  # Ctrl-C is the training process's to handle
            )
        try:
            self._connection.send(Setup(copied, copies, plugins.files_run, libraries))
            _wait_until_loaded(self._connection)
        except BaseException:
            self._process.kill()
            self.close()
            raise

    def fork(self) -> tuple[int, Connection]:
        """A new worker's process id, and the connection to it."""
        ours, theirs = Pipe()
        with theirs:
            pid = self._ask(None, theirs)
        try:
            _wait_until_loaded(ours)
        except BaseException:
            self.kill(pid)
            raise
        return pid, ours

    def kill(self, pid: int) -> None:
        self._ask(pid)

    def close(self) -> None:
        self._connection.close()
        self._process.wait()

    def _ask(self, pid: int | None, connection: Connection | None = None) -> int:
        try:
            with self._lock:
                self._connection.send(pid)
                if connection:
                    reduction.send_handle(self._connection, connection.fileno(), self._process.pid)
                return self._connection.recv()
        except (EOFError, OSError) as error:
            raise HintRLError("The process that starts the tools' workers has ended.") from error


def _wait_until_loaded(connection: Connection) -> None:
    try:
        fault = connection.recv() if connection.poll(START_SECONDS) else f"loading took over {START_SECONDS} s"
    except (EOFError, OSError):
        fault = "its process ended"
    if fault:
        raise CannotStart(fault)


class Worker:
    """One process, and the thread that talks to it. `ask` and `generation` are for work that was given to `submit`."""

    def __init__(self, fork_server: ForkServer) -> None:
        self.has_timed_out = False  # so something may still be running in it
        self._fork_server = fork_server
        self._starts = 0
        self._pid = 0
        self._connection: Connection | None = None
        self._queue: queue.SimpleQueue[tuple[Future, Work] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="hintrl-tool", daemon=True)
        self._thread.start()

    def submit(self, work: Work) -> Future:
        future: Future = Future()
        self._queue.put((future, work))
        return future

    def generation(self) -> int:
        """The number of its process, which is started if there is none. An earlier one's environments are gone."""
        if self._connection and self._connection.poll():  # it has died since its last call
            self._kill()
        if not self._connection:
            self._pid, self._connection = self._fork_server.fork()
            self._starts += 1
        return self._starts

    def holds(self, generation: int) -> bool:
        """Whether the process of that number is still there."""
        return bool(self._connection) and generation == self._starts

    def ask(self, seconds: float, request: tuple[Any, ...], is_unwanted: Callable[[], bool]) -> Result:
        """The result of `Runner.run`. The call is interrupted as soon as it `is_unwanted`."""
        if is_unwanted():
            raise Stopped
        try:
            copied = copy_for_worker((seconds, *request), self._fork_server.by_value)
        except Exception as error:  # any class may refuse in its own way
            return Result(CallOutcome.FAILED, f"its arguments cannot be copied to a worker ({first_line(error)})")
        assert self._connection
        try:
            self._connection.send_bytes(copied)
            has_answered = self._wait(self._connection, seconds, is_unwanted)
            result = self._connection.recv() if has_answered else Result(CallOutcome.TIMED_OUT)
        except (EOFError, OSError):
            has_answered = False
            result = Result(CallOutcome.FAILED, "The call ended its process.")
        if not has_answered:
            self._kill()
        self.has_timed_out |= has_answered and result.outcome is CallOutcome.TIMED_OUT
        return result

    def end(self) -> None:
        """Has the process killed once the work that was submitted is done."""
        self._queue.put(None)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:  # the garbage collector may close a pool on it
            self._thread.join()

    def _wait(self, connection: Connection, seconds: float, is_unwanted: Callable[[], bool]) -> bool:
        """Whether an answer comes in time. The worker keeps the deadline itself, unless compiled code holds it up."""
        due = time.monotonic() + seconds
        while not connection.poll(POLL_SECONDS):
            if time.monotonic() > due + KILL_SECONDS:
                return False
            if is_unwanted():
                os.kill(self._pid, INTERRUPT)
                return connection.poll(KILL_SECONDS)
        return True

    def _kill(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with connection:
                self._fork_server.kill(self._pid)

    def _serve(self) -> None:
        for future, work in iter(self._queue.get, None):
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
        self._kill()


class InProcess:
    """A worker's stand-in, which makes the calls in the training process. Its work must be done on the main thread."""

    has_timed_out = False

    def __init__(self, code: TaskCode) -> None:
        self.runner = Runner(code, catches_interrupt=False)

    def submit(self, work: Work) -> Future:
        future: Future = Future()
        future.set_result(work())
        return future

    def generation(self) -> int:
        return 1

    def holds(self, generation: int) -> bool:
        return generation == 1

    def ask(self, seconds: float, request: tuple[Any, ...], is_unwanted: Callable[[], bool]) -> Result:
        return self.runner.run(seconds, *request)

    def end(self) -> None:
        """It has no process of its own to end."""

    def join(self) -> None:
        """It has no thread of its own to wait for."""
