"""Checker processes that are killed at a deadline. A thread cannot be, and sympy can compute for ever."""

import json
import os
import queue
import selectors
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

START_SECONDS = 120
Start = Callable[[], subprocess.Popen[bytes]]  # a worker, in a session of its own, with pipes for calls and replies


class CheckerError(Exception):
    """The checker failed, which says nothing about the answer."""


def start_maths_worker() -> subprocess.Popen[bytes]:
    """Starts a checker process.

    It reads what a model wrote, so it gets none of the user's environment but the paths of its libraries.
    """
    kept = {
        name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_", "DYLD_", "OPENBLAS_"))
    }
    # Not multiprocessing: its children would import the user's script, and JAX with it.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "hintrl.grading.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**kept, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is the parent's to handle
    )


class _Worker:
    def __init__(self, start: Start) -> None:
        self._start_process = start
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: str, arguments: tuple[Any, ...], deadline: float) -> Any:
        try:
            if self._process is None:
                self._start()
            reply = self._exchange({"function": function, "arguments": arguments, "deadline": deadline}, deadline)
        except BaseException:
            self.stop()
            raise
        if "error" in reply:
            raise CheckerError(reply["error"])
        return reply["result"]

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(BrokenPipeError), process:  # closes the pipes and waits; a call may be left unsent
                pass

    def _start(self) -> None:
        self._process = self._start_process()
        try:
            self._exchange(None, START_SECONDS)
        except TimeoutError as error:
            raise CheckerError(f"the checker did not start within {START_SECONDS} s") from error

    def _exchange(self, call: dict[str, Any] | None, deadline: float) -> dict[str, Any]:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            if call:
                process.stdin.write(json.dumps(call).encode() + b"\n")
                process.stdin.flush()
        except BrokenPipeError as error:
            raise CheckerError(f"the checker had ended with status {process.wait()}") from error
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            if not selector.select(deadline):
                raise TimeoutError
        if not (line := process.stdout.readline()):
            raise CheckerError(f"the checker ended with status {process.wait()}")
        return json.loads(line)


class CheckerPool:
    """Calls the workers' functions, from any thread. A worker starts when it is first needed."""

    def __init__(self, size: int, start: Start = start_maths_worker) -> None:
        self._workers = [_Worker(start) for _ in range(size)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def call(self, function: str, *arguments: Any, deadline: float) -> Any:
        """What that function returns. Raises TimeoutError or CheckerError."""
        worker = self._idle.get()
        try:
            return worker.call(function, arguments, deadline)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
