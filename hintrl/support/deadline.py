"""A deadline for a user's function on the main thread. It leaves SIGALRM to that function's libraries."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

GRACE_SECONDS = 3.0  # that a call still gets once the run is asked to stop
WATCH_SECONDS = 0.25
stopping = threading.Event()


class Stopped(BaseException):
    """Abandons the sampling of a step, which has changed nothing yet."""


class Overdue(BaseException):
    """A call has passed its deadline. This is no Exception, so that a function's own `try` does not swallow it."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raises Overdue or Stopped in the body. Off the main thread Python delivers no signals, so it does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    done = threading.Event()
    started = time.monotonic()
    main = threading.get_ident()

    def is_due() -> bool:
        return time.monotonic() - started > (min(seconds, GRACE_SECONDS) if stopping.is_set() else seconds)

    def watch() -> None:
        while not done.wait(WATCH_SECONDS):
            if is_due():
                signal.pthread_kill(main, signal.SIGURG)

    def interrupt(*_: object) -> None:
        if is_due() and not done.is_set():
            raise Stopped if stopping.is_set() else Overdue

    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGURG, signal.SIGVTALRM)}
    signal.siginterrupt(signal.SIGVTALRM, False)  # it may reach any thread, whose system call should go on
    # Work such as 9**9**9 holds the interpreter's lock, which the watching thread needs. A timer of CPU time does not.
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, min(seconds, GRACE_SECONDS), WATCH_SECONDS)
    threading.Thread(target=watch, name="hintrl-deadline", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        for number, handler in previous.items():
            signal.signal(number, _ignore if handler is signal.SIG_DFL else handler)


def _ignore(*_: object) -> None:
    """Takes a signal that was already on its way. By default, the timer's would end the process."""
