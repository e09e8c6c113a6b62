"""The event loop on which a user's async functions run."""

import asyncio
import functools
from collections.abc import Awaitable
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from typing import Any

CANCEL_SECONDS = 0.1


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a semaphore or a client is bound to the loop that first used it."""
    return asyncio.new_event_loop()


@functools.cache
def _helper() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="hintrl-async")


def run_async(work: Awaitable[Any]) -> Any:
    """What the work gives. If the wait is interrupted, the work is cancelled."""
    loop = event_loop()
    task = asyncio.ensure_future(work, loop=loop)
    running = None
    try:
        if not asyncio._get_running_loop():
            return loop.run_until_complete(task)
        running = _helper().submit(loop.run_until_complete, task)  # in a notebook, this thread's loop is the kernel's
        return running.result()
    finally:
        if not task.done():
            loop.call_soon_threadsafe(task.cancel)
        blocks_loop = running and not futures.wait([running], CANCEL_SECONDS).done
        if blocks_loop:  # so later work needs another
            event_loop.cache_clear()
            _helper.cache_clear()
