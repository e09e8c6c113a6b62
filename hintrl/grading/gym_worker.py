"""Runs inside the sandbox, without hintrl: reads one JSON call a line, and has reasoning-gym score it.

A scorer may evaluate the answer as Python. So each call gets a forked process, which cannot affect the next one.
"""

import base64
import contextlib
import ctypes
import functools
import json
import os
import pickle
import resource
import signal
import sys
from typing import Any

PR_SET_DUMPABLE = 4
MOST_REPLY_BYTES = 4096


def confine(user: int | None, limits: dict[str, int]) -> None:
    if user:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for name, limit in limits.items():
        which = getattr(resource, f"RLIMIT_{name}")
        allowed = min(x for x in (limit, resource.getrlimit(which)[1]) if x != resource.RLIM_INFINITY)
        resource.setrlimit(which, (allowed, allowed))
    if sys.platform == "linux":  # or a child could reach this process's pipes through /proc
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)


@functools.cache
def dataset_of(generator: str, options: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(generator, seed=0, size=1, **json.loads(options))


def score(deadline: float, replies: int, generator: str, options: str, entry: str, answer: str) -> dict[str, Any]:
    """The reply to one call. An answer that ends its process earns nothing."""
    dataset = dataset_of(generator, options)
    token = os.urandom(16).hex()
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.close(replies)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            signal.alarm(int(deadline) + 5)  # ends it if the trainer died and cannot
            try:
                reply: dict[str, Any] = {
                    "result": float(dataset.score_answer(answer, pickle.loads(base64.b64decode(entry))))
                }
            except Exception as error:
                reply = {"error": f"{type(error).__name__}: {error}"[:300]}
            os.write(writer, (token + json.dumps(reply)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    os.set_blocking(reader, False)  # a process that the answer started may still hold the other end
    reported = b""
    with contextlib.suppress(BlockingIOError):
        reported = os.read(reader, MOST_REPLY_BYTES)
    os.close(reader)
    return json.loads(reported[len(token) :]) if reported.startswith(token.encode()) else {"result": 0.0}


def main() -> None:
    setup = json.loads(sys.argv[1])
    sys.path += setup["libraries"]
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever is printed must not look like a reply
    confine(setup["user"], setup["limits"])
    import reasoning_gym  # noqa: F401

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # from here on, it would be the model that prints
    os.dup2(1, 2)
    replies.write("{}\n")
    for line in sys.stdin:
        call = json.loads(line)
        reply = score(call["deadline"], replies.fileno(), *call["arguments"])
        replies.write(json.dumps(reply) + "\n")


if __name__ == "__main__":
    main()
