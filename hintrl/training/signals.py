"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hintrl.parallel.hosts import signal_elsewhere
from hintrl.support.deadline import Stopped, stopping


class StopRequest:
    signal_number: int | None = None

    def check(self) -> None:
        self.signal_number = self.signal_number or signal_elsewhere()
        if self.signal_number:
            raise Stopped


@contextmanager
def stop_on_signal() -> Iterator[StopRequest]:
    """A second Ctrl-C interrupts at once. Off the main thread Python delivers no signals, so nothing is set up."""
    request = StopRequest()

    def handle(number: int, _: object) -> None:
        if request.signal_number and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = number
        stopping.set()

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        stopping.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)
