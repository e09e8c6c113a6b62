"""Orbax logs a failure from each of its threads and tasks, and then raises it. We report it once."""

import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hintrl.errors import first_line


@contextmanager
def quietly() -> Iterator[None]:
    """$HINTRL_DEBUG keeps it all."""
    logger = logging.getLogger("absl")
    level = logger.level
    in_thread = threading.excepthook
    unraisable = sys.unraisablehook

    def unless_orbax(raised: Any) -> None:
        if not type(raised.thread).__module__.startswith("orbax"):
            in_thread(raised)

    def unless_late(raised: Any) -> None:
        if "Event loop is closed" not in str(raised.exc_value):  # a write that ended after the first had failed
            unraisable(raised)

    if not os.environ.get("HINTRL_DEBUG"):
        threading.excepthook = unless_orbax
        sys.unraisablehook = unless_late
        logger.setLevel(logging.CRITICAL)
        logging.getLogger("asyncio").addFilter(_is_not_tensorstores)  # it stays: tasks are logged when they are freed
    try:
        yield
    finally:
        threading.excepthook = in_thread
        sys.unraisablehook = unraisable
        logger.setLevel(level)


def cause_of(error: Exception) -> str:
    """TensorStore's message ends in the system's own reason, and then in details in brackets."""
    line = first_line(error.__cause__ or error)
    message, *details = re.split(r" \[(?:\w+|source locations)=", line)
    return (message.rpartition(": ")[2] if details else line)[:160]


def _is_not_tensorstores(record: logging.LogRecord) -> bool:
    return not (record.exc_info and re.search("OCDBT|TensorStore|os_error_code", str(record.exc_info[1])))
