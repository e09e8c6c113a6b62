"""The pool of a task's environments. Each is made once, in one worker, and is reset for one episode after another."""

import itertools
import threading
from dataclasses import dataclass

from hintrl.messages import CallOutcome
from hintrl.support.logs import log
from hintrl.tools.runner import Result, TaskCode
from hintrl.tools.workers import CannotStart, ForkServer, InProcess, Worker


@dataclass(eq=False)
class Slot:
    """Where one episode at a time makes its calls: a worker, and the number of an environment there."""

    worker: Worker | InProcess
    number: int
    generation: int = 0  # of the worker's process in which the environment was made
    is_spoilt: bool = False  # the environment failed or was interrupted, so it is not used again


class Pool:
    """Has up to `size` workers, which start when they are needed. At 0, calls are made in the training process."""

    def __init__(self, code: TaskCode, size: int, seconds: float) -> None:
        self.seconds = seconds
        self.is_closed = False
        self._size = size
        self._lock = threading.RLock()  # the garbage collector gives back an abandoned episode's slot, on any thread
        self._numbers = itertools.count()
        self._slots: dict[Worker | InProcess, list[Slot]] = {}
        self._idle: list[Slot] = []
        self._ended: list[Worker | InProcess] = []
        self._close_faults: list[str] = []
        self._fork_server = _start_fork_server(code) if size else None
        if not self._fork_server:
            self._slots[InProcess(code)] = []

    def take(self) -> Slot:
        with self._lock:
            self._retire_workers()
            if self._idle:
                return self._idle.pop()
            working = [worker for worker in self._slots if not worker.has_timed_out]
            if self._fork_server and len(working) < self._size:
                working = [Worker(self._fork_server)]
                self._slots[working[0]] = []
            worker = min(working, key=lambda worker: len(self._slots[worker]))
            slot = Slot(worker, next(self._numbers))
            self._slots[worker].append(slot)
            return slot

    def give_back(self, slot: Slot) -> None:
        with self._lock:
            if self.is_closed:
                return
            if slot.is_spoilt:
                self._discard(slot)
            else:
                self._idle.append(slot)
            self._retire_workers()

    def close(self) -> None:
        """Interrupts any calls, closes every environment, and ends the workers."""
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            for worker, slots in self._slots.items():
                for slot in list(slots):
                    self._discard(slot)
                worker.end()
        for worker in [*self._slots, *self._ended]:
            worker.join()
        if self._fork_server:
            self._fork_server.close()
        if self._close_faults:
            log.warning("%d environment(s) failed to close: %s", len(self._close_faults), self._close_faults[0])

    def _retire_workers(self) -> None:
        """Ends each worker in which a call timed out, as its episodes end. What that call started may still run."""
        for worker in [worker for worker in self._slots if worker.has_timed_out]:
            for slot in [slot for slot in self._idle if slot.worker is worker]:
                self._idle.remove(slot)
                self._discard(slot)
            if not self._slots[worker]:
                del self._slots[worker]
                self._ended.append(worker)
                worker.end()

    def _discard(self, slot: Slot) -> None:
        def close_environment() -> None:
            result = Result(CallOutcome.ANSWERED)
            if slot.worker.holds(slot.generation):
                result = slot.worker.ask(self.seconds, ("close", slot.number), lambda: False)
            if result.outcome is not CallOutcome.ANSWERED:
                self._close_faults.append(result.value or "it took over task.tool_seconds")

        self._slots[slot.worker].remove(slot)
        slot.worker.submit(close_environment)


def _start_fork_server(code: TaskCode) -> ForkServer | None:
    """One whose workers get a copy of the user's code, or else import it. None if they can do neither."""
    try:
        return ForkServer(code, copies=True)
    except CannotStart as error:
        cause = str(error)
    fork_server = None
    try:
        fork_server = ForkServer(code, copies=False)
        fork_server.kill(fork_server.fork()[0])
    except CannotStart:
        if fork_server:
            fork_server.close()
        log.warning(
            "The tools cannot be copied to a worker process (%s), so their calls take turns in the training process. "
            "Define them in a file that can be imported, or set task.concurrency=0.",
            cause,
        )
        return None
    log.info("The tools cannot be copied (%s), so each worker imports them afresh.", cause)
    return fork_server
