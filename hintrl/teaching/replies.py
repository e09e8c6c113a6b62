"""Keeps a teacher's replies, so that a resumed run pays for nothing twice and sees what it saw before."""

import threading
from concurrent.futures import Future
from dataclasses import asdict

from hintrl.errors import HintRLError
from hintrl.support import storage
from hintrl.support.seeding import derive_seed
from hintrl.teaching.teacher import CalledTeacher, Query, Reply

FORMAT = 1


class RememberingTeacher:
    """The key holds the query's seed, so a retry or a later step gets a fresh reply to the same message."""

    def __init__(self, teacher: CalledTeacher, name: str) -> None:
        self._teacher = teacher
        self._name = name
        self._lock = threading.RLock()
        self._file: storage.Path | None = None
        self._journal: storage.Journal | None = None
        self._rows: dict[str, dict] = {}
        self._is_closed = False

    def keep_in(self, file: storage.Path) -> None:
        """Looks for replies in `file` from now on, and adds new ones to it."""
        with self._lock:
            self.flush()
            rows = storage.read_journal(file, "key")
            if any(row["format"] > FORMAT for row in rows):
                raise HintRLError(f"{file} was written by a newer hintrl. Upgrade to read it.")
            self._file = file
            self._journal = None
            self._rows = {row["key"]: row for row in rows}

    def submit(self, query: Query) -> Future[Reply]:
        key = f"{derive_seed(self._name, query.message, query.temperature, query.max_tokens, query.seed):016x}"
        kept: Future[Reply] = Future()
        if row := self._rows.get(key):
            kept.set_result(Reply(**row["reply"]))
            return kept

        def keep(call: Future[Reply]) -> None:
            try:
                self._store(key, call.result())
                kept.set_result(call.result())
            except BaseException as error:  # a callback's error would be lost, and the scheduler would wait for ever
                kept.set_exception(error)

        self._teacher.submit(query).add_done_callback(keep)
        return kept

    def forget(self) -> None:
        """Deletes the replies of the current file, and keeps no further ones there."""
        with self._lock:
            if self._file:
                self._file.unlink(missing_ok=True)
            self._file = None
            self._journal = None
            self._rows = {}

    def flush(self) -> None:
        with self._lock:
            if self._journal:
                self._journal.flush()

    def close(self) -> None:
        if not self._is_closed:  # several graders may share a judge
            self._is_closed = True
            self._teacher.close()
        self.flush()

    def _store(self, key: str, reply: Reply) -> None:
        with self._lock:
            if self._file and not reply.unreachable:
                if not self._journal:
                    self._file.parent.mkdir(parents=True, exist_ok=True)
                    self._journal = storage.Journal(self._file, self._rows.values())
                self._journal.add({"format": FORMAT, "key": key, "reply": asdict(reply)})
