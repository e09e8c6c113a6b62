"""Messages for people go to stderr, above the progress bar."""

import logging
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")
log = logging.getLogger("hintrl")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(label + record.getMessage(), file=sys.stderr)


def show_logs() -> None:
    """Prints our messages, unless the caller has given the `hintrl` logger a handler of their own."""
    if not log.handlers:
        log.addHandler(_AboveProgressBar())
        log.setLevel(logging.INFO)
        log.propagate = False


def progress_bar(description: str, total: int, unit: str, initial: int = 0, leave: bool = True) -> tqdm:
    """A bar with an ETA. It redraws rarely when stderr is a log file."""
    interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 15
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
