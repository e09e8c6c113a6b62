"""The processes that run tools: a fork server, and the workers that it forks and kills for the training process.

The training process cannot fork them itself, since it holds the accelerator and JAX's threads.
"""

import contextlib
import importlib
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from hintrl.errors import first_line
from hintrl.messages import CallOutcome
from hintrl.support.deadline import Overdue
from hintrl.support.event_loop import event_loop
from hintrl.support.logs import log
from hintrl.tools.copies import load_in_worker
from hintrl.tools.runner import Result, Runner

INTERRUPT = signal.SIGUSR1  # ends a worker's call now
ORPHAN_SECONDS = 5  # for the workers to close their environments, if the training process dies


class Setup(NamedTuple):
    code: bytes  # a `TaskCode`, as a pickle
    is_copy: bool  # it holds the code itself, and is loaded once for all workers. Otherwise each imports it
    files: Mapping[str, tuple[Path, bytes]]
    libraries: Sequence[str]  # that are imported once for all workers


def serve_forks(trainer: Connection) -> None:
    """Forks a worker for each None that it is sent, and kills the worker of each process id."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # a stop is the training process's to handle
    setup: Setup = trainer.recv()
    for name in setup.libraries:
        importlib.import_module(name)
    runner = _load(setup, trainer) if setup.is_copy else None
    trainer.send("")
    workers: set[int] = set()
    with contextlib.suppress(EOFError, OSError):
        while True:
            pid = trainer.recv()
            if pid:
                workers.remove(pid)
                _kill(pid)
            else:
                pid = _fork_worker(trainer, setup, runner)
                workers.add(pid)
            trainer.send(pid)
    for pid in workers:
        os.kill(pid, INTERRUPT)
    time.sleep(ORPHAN_SECONDS if workers else 0)
    for pid in workers:
        _kill(pid)


def _load(setup: Setup, trainer: Connection) -> Runner:
    """The user's code, ready to run. If it does not load, the training process is told why, and this one ends."""
    try:
        return Runner(load_in_worker(setup.code, setup.files), catches_interrupt=True)
    except BaseException as error:
        trainer.send(first_line(error))
        os._exit(1)


def _fork_worker(trainer: Connection, setup: Setup, runner: Runner | None) -> int:
    descriptor = reduction.recv_handle(trainer)
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as connection:
        pid = os.fork()
        if pid:
            os.setpgid(pid, pid)  # so that whatever its tools start is killed with it
            return pid
        try:
            trainer.close()
            if "numpy.random" in sys.modules:  # Python's own generator is seeded again by the fork
                sys.modules["numpy.random"].seed()
            runner = runner or _load(setup, connection)
            connection.send("")
            _work(connection, runner, setup)
        finally:
            os._exit(0)


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # it has ended already
        os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _work(trainer: Connection, runner: Runner, setup: Setup) -> None:
    """Answers requests until the training process is gone."""
    is_busy = False

    def interrupt(*_: object) -> None:
        if is_busy:
            raise Overdue

    signal.signal(INTERRUPT, interrupt)
    with contextlib.suppress(EOFError, OSError):
        while True:
            _wait_for_request(trainer)
            request = trainer.recv_bytes()
            try:
                is_busy = True
                result = runner.run(*load_in_worker(request, setup.files))
                is_busy = False
            except (Exception, Overdue) as error:
                is_busy = False
                result = Result(CallOutcome.FAILED, first_line(error))
            trainer.send(result)
    for number in list(runner.environments):
        result = runner.run(ORPHAN_SECONDS, "close", number)
        if result.outcome is not CallOutcome.ANSWERED:
            log.warning("An environment could not be closed: %s", result.value or result.outcome)


def _wait_for_request(trainer: Connection) -> None:
    """Keeps any event loop running meanwhile, since an async client must answer its server's pings."""
    if not event_loop.cache_info().currsize:
        return
    loop = event_loop()
    loop.add_reader(trainer.fileno(), loop.stop)
    while not trainer.poll():
        loop.run_forever()
    loop.remove_reader(trainer.fileno())


def main() -> None:
    trainer = Connection(int(sys.argv[1]))
    del sys.argv[1:]  # a user's module may parse them
    serve_forks(trainer)
