"""A checker process for maths: reads one JSON call a line, and writes one JSON reply a line."""

import importlib
import json
import logging
import math
import os
import resource
import signal
import sys

MEMORY_BYTES = 4 * 2**30


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints must not look like a reply
    if sys.platform == "linux":
        limit = min(x for x in (MEMORY_BYTES, *resource.getrlimit(resource.RLIMIT_AS)) if x != resource.RLIM_INFINITY)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeout is off
    checker = importlib.import_module("hintrl.grading.maths")
    checker.prepare()  # outside any deadline
    replies.write("{}\n")
    for line in sys.stdin:
        call = json.loads(line)
        signal.alarm(math.ceil(call["deadline"]) + 5)  # ends this process if the parent died and cannot
        try:
            reply = {"result": getattr(checker, call["function"])(*call["arguments"])}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"[:500]}
        signal.alarm(0)
        replies.write(json.dumps(reply) + "\n")


if __name__ == "__main__":
    serve()
