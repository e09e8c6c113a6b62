"""Runs inside the sandbox, on the standard library alone. It reports its token only if it reaches its end."""

import json
import os
import resource
import sys
import traceback
import types
from typing import Any

# Contest solutions use these names without importing them.
CONTEST_MODULES = ("typing", "collections", "itertools", "functools", "heapq", "bisect", "string")


def run_unit_tests(module: types.ModuleType) -> None:
    import unittest

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromModule(module).run(result)
    for _, trace in result.errors + result.failures:
        sys.exit(trace)
    if result.skipped or not result.testsRun:  # a solution could raise SkipTest
        sys.exit("tests were skipped")


def call(names: dict[str, Any], function: str) -> Any:
    target = getattr(names["Solution"](), function) if "Solution" in names else names[function]
    return target(*(json.loads(line) for line in sys.stdin if line.strip()))


def main() -> None:
    with open(int(sys.argv[1])) as source:
        job = json.load(source)
    report, token, write, leave = int(sys.argv[2]), job.pop("token"), os.write, os._exit
    if job["user"]:
        os.setgroups([])
        os.setgid(job["user"])
        os.setuid(job["user"])
    for name, limit in job["limits"].items():
        which = getattr(resource, f"RLIMIT_{name}")
        allowed = min(x for x in (limit, resource.getrlimit(which)[1]) if x != resource.RLIM_INFINITY)
        resource.setrlimit(which, (allowed, allowed))
    sys.argv[1:] = []
    sys.setrecursionlimit(50_000)
    write(report, b"started\n")

    kind, result = job["kind"], None
    module = types.ModuleType("__main__" if kind == "stdin" else "solution")
    harness, sys.modules[module.__name__] = sys.modules["__main__"], module  # noqa: F841
    names = vars(module)
    if kind == "call":
        exec("".join(f"from {m} import *\nimport {m}\n" for m in CONTEST_MODULES if m != "bisect"), names)
        exec("from bisect import *\nimport bisect, math, re, sys\nfrom math import ceil, floor, gcd, inf, sqrt", names)
    try:
        for part in ("preamble", "code", "tests"):
            exec(compile(job[part], part, "exec"), names)
    except AssertionError as error:  # it has no text of its own, so its line is shown
        lines = [frame.lineno or 1 for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "tests"]
        if lines and not str(error):
            sys.exit("AssertionError: " + job["tests"].split("\n")[lines[-1] - 1].strip())
        raise
    except SystemExit as stop:
        if kind != "stdin" or stop.code:  # a program judged by its output may end itself
            raise
    if kind == "unittest":
        run_unit_tests(module)
    if kind == "call":
        result = call(names, job["entry_point"])
    write(report, (token + json.dumps(result)).encode())
    if kind != "stdin":  # that kind may still have threads to finish and output to flush
        leave(0)


if __name__ == "__main__":
    main()
