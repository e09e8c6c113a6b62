"""Process 0 decides, and every process executes.

A command runs on process 0 alone, with the data, the method, the graders and the teacher. Each function that
touches the mesh is marked `@everywhere`: a call is broadcast, and the other hosts do nothing but repeat those calls.
"""

import functools
import importlib
import ipaddress
import logging
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import jax

from hintrl.errors import HintRLError, first_line
from hintrl.parallel.allocators import claim_gpu_memory, keep_freed_memory, run_on_calling_thread
from hintrl.parallel.channel import Channel
from hintrl.parallel.compilations import show_compilations
from hintrl.parallel.compiler_flags import set_compiler_flags
from hintrl.support import storage
from hintrl.support.logs import activity, log

F = TypeVar("F", bound=Callable[..., Any])

HEARTBEAT_SECONDS = 30
LOST_PEERS = 42  # the exit status on which XPK and the launcher start a job again
_CONNECTION = re.compile(
    r"UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|Gloo|[Cc]onnection (reset|closed|refused)|heartbeat|barrier"
)
_channel: Channel | None = None  # set while process 0 is deciding, outside any broadcast call


def everywhere(function: F) -> F:
    """Makes every host run a module-level function when process 0 calls it.

    Its arguments are pickled, and its device arrays come from such functions.
    """

    @functools.wraps(function, updated=())
    def call(*arguments: Any, **keywords: Any) -> Any:
        global _channel
        channel = _channel
        if not channel:
            return function(*arguments, **keywords)
        _channel = None
        try:
            channel.send(("call", function.__module__, function.__name__, arguments, keywords))
            result = function(*arguments, **keywords)
            channel.register(result)
        except BaseException as error:
            _abort(error)
        _channel = channel
        return result

    call.on_this_host = function  # type: ignore[attr-defined]
    return cast(F, call)


def command(function: F) -> F:
    """Makes a function one that every host calls and process 0 runs. All get its result or its error."""
    shown = activity(f"Running {function.__qualname__.lstrip('_')}")(function)

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        global _channel
        start()
        if jax.process_count() == 1 or _channel:
            return shown(*arguments, **keywords)
        channel = Channel()
        channel.register_arguments((arguments, keywords))
        if jax.process_index():
            return _follow(channel)
        _channel = channel
        try:
            result = shown(*arguments, **keywords)
        except BaseException as error:
            if isinstance(error, jax.errors.JaxRuntimeError):
                _abort(error)
            _end(channel, ("raise", str(error) if isinstance(error, HintRLError) else first_line(error)))
            raise
        _end(channel, ("return", result))
        return result

    return cast(F, run)


def signal_elsewhere() -> int:
    """A signal that another host has had, as of the last broadcast."""
    return _channel.signal_number if _channel else 0


def start() -> None:
    """Joins the other hosts, if the environment names any, and keeps compiled programs on disk."""
    claim_gpu_memory()
    run_on_calling_thread()
    set_compiler_flags()
    show_compilations()
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(storage.cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    address = os.environ.get("HINTRL_COORDINATOR") or (
        "auto" if "," in os.environ.get("TPU_WORKER_HOSTNAMES", "") else ""
    )
    if address and not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
        storage.forget_listings()  # the other hosts get their paths ready-made
        try:
            with activity("Waiting for the other hosts"):
                jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_SECONDS, **_cluster(address))
        except jax.errors.JaxRuntimeError as error:
            _abort(error)
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise HintRLError("This slice has several hosts. Set HINTRL_COORDINATOR=auto on each, as launch/tpu.py does.")
    if jax.process_count() > 1:
        _connect()
    if jax.process_index():
        log.setLevel(logging.WARNING)  # process 0 says what is going on
    if jax.default_backend() == "cpu":
        keep_freed_memory()


@functools.cache
def _connect() -> None:
    """Opens the hosts' connections now. The first collective waits only briefly, and process 0 may soon be busy."""
    try:
        Channel().send(None)
    except jax.errors.JaxRuntimeError as error:
        _abort(error)


def _cluster(address: str) -> dict[str, Any]:
    if address == "auto":
        return {}
    try:
        count, index = (int(os.environ[name]) for name in ("HINTRL_PROCESSES", "HINTRL_PROCESS"))
    except (KeyError, ValueError) as error:
        raise HintRLError("HINTRL_COORDINATOR needs the numbers HINTRL_PROCESSES and HINTRL_PROCESS too.") from error
    where = {"coordinator_address": address, "coordinator_bind_address": _bind_address(address)}
    return {**where, "num_processes": count, "process_id": index, "cluster_detection_method": "deactivate"}


def _bind_address(address: str) -> str | None:
    """Where the coordinator listens. For a host name that is everywhere, since Debian gives a host's own a loopback."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return address if host == "localhost" else None
    return address


def _end(channel: Channel, message: tuple[str, Any]) -> None:
    global _channel
    _channel = None
    try:
        channel.send(message)
    except BaseException as error:
        _abort(error)


def _follow(channel: Channel) -> Any:
    def note(number: int, _: object) -> None:
        channel.signal_number = number

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        message = channel.receive()
        while message[0] == "call":
            _, module, name, arguments, keywords = message
            function = getattr(importlib.import_module(module), name)
            channel.register(function.on_this_host(*arguments, **keywords))
            message = channel.receive()
    except BaseException as error:
        _abort(error)
    for number, handler in previous.items():
        signal.signal(number, handler)
    if message[0] == "raise":
        raise HintRLError(f"Process 0 stopped: {message[1]}")
    return message[1]


def _abort(error: BaseException) -> NoReturn:
    """The hosts are out of step. An orderly exit would wait for the others, who learn of this one from its absence."""
    if not isinstance(error, HintRLError):
        traceback.print_exception(error)
    print(f"error: this host failed, which ends all hosts: {error}", file=sys.stderr, flush=True)
    os._exit(LOST_PEERS if not isinstance(error, HintRLError) and _CONNECTION.search(str(error)) else 1)
