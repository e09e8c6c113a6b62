"""A teacher that is a Python function: `teacher(message) -> str`, with `seed` if it takes that too."""

import inspect
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from hintrl.errors import HintRLError
from hintrl.keys import TeacherSettings
from hintrl.support.plugins import describe, load_function
from hintrl.teaching.teacher import Query, Reply

PATIENCE_SECONDS = 0.05
_OFFERED = ("seed", "temperature", "max_tokens")


class FunctionTeacher:
    def __init__(self, settings: TeacherSettings, role: str = "teacher") -> None:
        self._role = role
        self._function = load_function(settings.model, f"The {role}")
        self._deadline = settings.deadline_seconds
        signature = inspect.signature(self._function)
        self._keywords = [name for name in _OFFERED if name in signature.parameters]
        try:
            signature.bind("", **dict.fromkeys(self._keywords))
        except TypeError as error:
            raise HintRLError(f"The {role} {settings.model} must take one message, as text: {error}.") from error
        self._closed = threading.Event()
        self._threads = ThreadPoolExecutor(settings.concurrency, thread_name_prefix="hintrl-teacher")

    def submit(self, query: Query) -> Future[Reply]:
        return self._threads.submit(self._call_in_time, query)

    def close(self) -> None:
        self._closed.set()  # the process's exit waits for these threads
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _call_in_time(self, query: Query) -> Reply:
        """A function cannot be stopped. Past the deadline it is left behind, on a thread that will not block exit."""
        replies: list[Reply] = []
        started = time.monotonic()
        call = threading.Thread(target=lambda: replies.append(self._call(query)), daemon=True)
        call.start()
        while call.is_alive() and not self._closed.is_set() and time.monotonic() - started < self._deadline:
            call.join(PATIENCE_SECONDS)
        late = Reply(failure=f"no reply within {self._role}.deadline_seconds ({self._deadline:g})", unreachable=True)
        return replace(replies[0] if replies else late, seconds=time.monotonic() - started)

    def _call(self, query: Query) -> Reply:
        try:
            text = self._function(query.message, **{name: getattr(query, name) for name in self._keywords})
        except (Exception, SystemExit) as error:
            return Reply(failure=describe(error), unreachable=True)
        return Reply(text) if isinstance(text, str) else Reply(failure=f"it returned {type(text).__name__}, not text")
