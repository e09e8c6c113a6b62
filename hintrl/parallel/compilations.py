"""Shows a compilation that holds up the work, as an activity."""

import functools
import threading
from contextlib import ExitStack

import jax

from hintrl.support.logs import activity

COMPILING = "/jax/core/compile/backend_compile_duration"


@functools.cache
def show_compilations() -> None:
    """Names each program that JAX compiles on the main thread. Other threads compile ahead, and are shown by theirs."""
    under_way = ExitStack()

    def is_shown(event: str) -> bool:
        return event == COMPILING and threading.current_thread() is threading.main_thread()

    def begin(event: str, value: float, fun_name: str | int = "", **_: object) -> None:
        if is_shown(event):
            under_way.enter_context(activity(f"Compiling {fun_name}, at a new shape"))

    def end(event: str, duration_secs: float, **_: object) -> None:
        if is_shown(event):
            under_way.close()

    jax.monitoring.register_scalar_listener(begin)
    jax.monitoring.register_event_duration_secs_listener(end)
