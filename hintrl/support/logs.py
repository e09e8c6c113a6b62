"""Messages for people go to stderr, above the progress bar. Long work says what it is, every few seconds."""

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")
log = logging.getLogger("hintrl")

MOST_SILENT_SECONDS = 7.0
WATCH_SECONDS = 0.5


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(label + record.getMessage(), file=sys.stderr)
        _status.spoke_at = time.monotonic()


class _Activity(NamedTuple):
    what: str
    started: float


class _Status:
    """Shows the newest activity once nothing has been said for a while: on a screen in one line that changes."""

    def __init__(self) -> None:
        self.activities: list[_Activity] = []
        self.spoke_at = 0.0
        self._lock = threading.Lock()
        self._line: tqdm | None = None
        self._watcher: threading.Thread | None = None

    def begin(self, activity: _Activity) -> None:
        with self._lock:
            if not self.activities:
                self.spoke_at = activity.started
            self.activities.append(activity)
            if not (self._watcher and self._watcher.is_alive()):
                self._watcher = threading.Thread(target=self._watch, name="hintrl-status", daemon=True)
                self._watcher.start()

    def end(self, activity: _Activity) -> None:
        with self._lock:
            self.activities.remove(activity)
            if not self.activities:
                self._close_line()

    def swap(self, activities: list[_Activity]) -> list[_Activity]:
        """Puts these in the place of those under way, which are returned."""
        with self._lock:
            under_way = self.activities
            self.activities = activities
            self.spoke_at = time.monotonic()
            self._close_line()
            return under_way

    def _close_line(self) -> None:
        if self._line is not None:
            self._line.close()
            self._line = None

    def _watch(self) -> None:
        while True:
            time.sleep(WATCH_SECONDS)
            with self._lock:
                is_due = self._line is not None or time.monotonic() - self.spoke_at >= MOST_SILENT_SECONDS
                if self.activities and is_due and log.isEnabledFor(logging.INFO):
                    self._show(self.activities[-1])

    def _show(self, activity: _Activity) -> None:
        text = f"{activity.what} ({time.monotonic() - activity.started:.0f} s)"
        self.spoke_at = time.monotonic()
        if not _is_on_screen():
            log.info("%s", text)
        elif self._line is None:
            self._line = tqdm(desc=text, bar_format="{desc}", leave=False, file=sys.stderr)
        else:
            self._line.set_description_str(text)


_status = _Status()


@contextmanager
def activity(what: str, announce: bool = False) -> Iterator[None]:
    """Names the work of a block or a function, to be shown if it lasts. With `announce`, it is shown at once too."""
    if announce:
        log.info("%s.", what)
    under_way = _Activity(what, time.monotonic())
    _status.begin(under_way)
    try:
        yield
    finally:
        _status.end(under_way)


@contextmanager
def no_status() -> Iterator[None]:
    """Shows only the activities that begin inside the block. It is for waiting on the user."""
    under_way = _status.swap([])
    try:
        yield
    finally:
        _status.swap(under_way)


def _is_on_screen() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def show_logs() -> None:
    """Prints our messages, unless the caller has given the `hintrl` logger a handler of their own."""
    if not log.handlers:
        log.addHandler(_AboveProgressBar())
        log.setLevel(logging.INFO)
        log.propagate = False


def progress_bar(description: str, total: int, unit: str, initial: int = 0, leave: bool = True) -> tqdm:
    """A bar with an ETA. It redraws rarely when stderr is a log file."""
    interval = 0.2 if _is_on_screen() else 15
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        initial=initial,
        leave=leave,
        mininterval=interval,
        maxinterval=60,
        file=sys.stderr,
        dynamic_ncols=True,
    )


def progress(items: Iterable[T], description: str, unit: str) -> Iterable[T]:
    """A bar that appears only if the work turns out to be long."""
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(
        items, description, unit=unit, unit_scale=True, leave=False, delay=3, mininterval=interval, file=sys.stderr
    )
