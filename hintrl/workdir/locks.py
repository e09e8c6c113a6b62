"""Keeps a second run out of a workdir. A dead run's lock never blocks its restart."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import filelock

from hintrl.errors import HintRLError, first_line
from hintrl.support import storage
from hintrl.support.logs import log

BEAT_SECONDS = 5.0
MISSED_BEATS = 4


class InUse(HintRLError):
    def __init__(self, folder: storage.Path) -> None:
        super().__init__(f"Another run is using {folder}. Stop it, or choose another --workdir.")


def lock_of(folder: storage.Path) -> AbstractContextManager[Callable[[], None]]:
    """The lock that suits the folder. It raises InUse, and gives a function that does so if the lock was lost."""
    return lease(folder) if storage.is_object_store(folder) else file_lock(folder)


@contextmanager
def file_lock(folder: storage.Path) -> Iterator[Callable[[], None]]:
    """Locks a folder on a disk. The lock ends with the process, however that ends."""
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise InUse(folder) from error
    try:
        yield lambda: None
    finally:
        lock.release()


@contextmanager
def lease(folder: storage.Path) -> Iterator[Callable[[], None]]:
    """Locks a folder in an object store. The holder keeps changing a file, and one that has stopped changing is free.

    Two runs that start together may both take it. One then finds the other's name there, and the
    function that is yielded raises.
    """
    file = folder / ".lease"
    owner = uuid.uuid4().hex
    ended = threading.Event()
    lost = threading.Event()

    def read() -> str:
        return file.read_text() if file.exists() else ""

    seen = read()
    if seen:
        log.info("Waiting %.0f s, to see whether the run that holds %s is alive.", MISSED_BEATS * BEAT_SECONDS, folder)
        for _ in range(MISSED_BEATS):
            time.sleep(BEAT_SECONDS)
            if read() not in (seen, ""):
                raise InUse(folder)

    def beat() -> None:
        while not ended.wait(BEAT_SECONDS) and not lost.is_set():
            try:
                holder = read()
                if holder and not holder.startswith(owner):
                    lost.set()
                else:
                    file.write_text(f"{owner} {time.time()}")
            except Exception as error:
                log.warning("Could not renew the lease on %s (%s).", folder, first_line(error))

    def check() -> None:
        if lost.is_set():
            raise InUse(folder)

    file.write_text(f"{owner} {time.time()}")
    heart = threading.Thread(target=beat, name="hintrl-lease", daemon=True)
    heart.start()
    try:
        yield check
    finally:
        ended.set()
        heart.join()
        if not lost.is_set():
            file.unlink(missing_ok=True)
