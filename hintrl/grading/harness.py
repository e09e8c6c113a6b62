"""Runs inside the sandbox, on the standard library alone. It reports its token only if it reaches its end."""

import builtins
import functools
import importlib.util
import json
import math
import os
import re
import resource
import sys
import traceback
import types
from typing import Any

CANNOT_RUN_APART = "the tests need the program's process"
PR_SET_DUMPABLE = 4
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


def confine(user: int | None, limits: dict[str, int]) -> None:
    if user:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for name, limit in limits.items():
        which = getattr(resource, f"RLIMIT_{name}")
        allowed = min(x for x in (limit, resource.getrlimit(which)[1]) if x != resource.RLIM_INFINITY)
        resource.setrlimit(which, (allowed, allowed))


def run_program(job: dict[str, Any], names: dict[str, Any]) -> None:
    if job["kind"] == "call":
        exec("".join(f"from {m} import *\nimport {m}\n" for m in CONTEST_MODULES if m != "bisect"), names)
        exec("from bisect import *\nimport bisect, math, re, sys\nfrom math import ceil, floor, gcd, inf, sqrt", names)
    try:
        for part in ("preamble", "code"):
            exec(compile(job[part], part, "exec"), names)
    except SystemExit as stop:
        if job["kind"] != "stdin" or stop.code:  # a program judged by its output may end itself
            raise


def run_tests(job: dict[str, Any], source: str, module: types.ModuleType) -> None:
    names = vars(module)
    try:
        exec(compile(source, "tests", "exec"), names)
        for name in re.findall(r"^def (test\w*)\(\)", source, re.MULTILINE):
            if len(re.findall(rf"\b{name}\b", source)) == 1:  # it was written for pytest to call
                names[name]()
    except AssertionError as error:  # it has no text of its own, so its line is shown
        lines = [frame.lineno or 1 for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "tests"]
        if lines and not str(error):
            sys.exit("AssertionError: " + source.split("\n")[lines[-1] - 1].strip())
        raise
    if job["kind"] == "unittest":
        run_unit_tests(module)


def fork_program(job: dict[str, Any], names: dict[str, Any], bridge: Any, private: list[int]) -> tuple[Any, Any]:
    """Runs the program in a process of its own, which never sees the tests. Gives its replies and its requests."""
    if sys.platform == "linux":  # or the program could reach this process through /proc
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)
    requests = os.pipe()
    replies = os.pipe()
    if os.fork():
        os.close(requests[0])
        os.close(replies[1])
        return open(replies[0], "rb"), open(requests[1], "wb")
    try:
        for descriptor in (*private, requests[1], replies[0]):
            os.close(descriptor)
        run_program(job, names)
        bridge.Server(names).serve(os.fdopen(requests[0], "rb"), os.fdopen(os.dup(replies[1]), "wb"))
    except BaseException as error:
        if not isinstance(error, SystemExit):
            traceback.print_exc()
    os._exit(1)


def test_apart(
    job: dict[str, Any], source: str, module: types.ModuleType, bridge: Any, pipes: tuple[Any, Any], finish: Any
) -> None:
    """Runs the tests on the program in the other process. They keep their own builtins, modules and helpers."""
    names = vars(module)
    exec(compile(job["given"], "preamble", "exec"), names)
    program = bridge.Program(*pipes, given=set(names), cannot_cross=lambda: finish(CANNOT_RUN_APART))
    wanted = [name for name in job["wanted"] if name not in names or name == job["entry_point"]]
    found = program.ask("names", *wanted)
    names.update({name: found[name] for name in wanted if name in found})
    names.update({name: importlib.import_module(name) for name in job["modules"]})
    run_tests(job, source, module)


def test_together(job: dict[str, Any], source: str, module: types.ModuleType) -> None:
    """Runs tests that need the program's own process. It may not change their checks, or give a result that lies."""
    import unittest

    checks = [vars(owner) for owner in (builtins, math, unittest.TestCase, unittest.TestResult)]
    before = [dict(attributes) for attributes in checks]
    names = vars(module)
    run_program(job, names)
    for now, then in zip(checks, before, strict=True):
        if any(now.get(name) is not value for name, value in then.items()):
            sys.exit("it changes what the tests check with")
    for name in set(job["wanted"]) & set(names):
        owner = names[name] if isinstance(names[name], type) else module
        for member in [name] if owner is module else [x for x in vars(owner) if not x.startswith("_")]:
            if isinstance(vars(owner)[member], types.FunctionType):
                setattr(owner, member, with_honest_results(vars(owner)[member], job["wanted"]))
    run_tests(job, source, module)


def with_honest_results(function: Any, tested: list[str]) -> Any:
    """The function, but it ends the run if its result decides for itself what it equals."""
    leave = os._exit

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        is_for_tests = sys._getframe(1).f_code.co_filename != "code"
        if is_for_tests and lies(result, tested, {}):
            os.write(2, b"\nits result is an object with a comparison of its own\n")
            leave(1)
        return result

    return checked


def lies(value: Any, tested: list[str], seen: dict[int, Any]) -> bool:
    """Whether a value, or one in it, has a comparison that the program wrote, or equals what nothing should."""
    kind = type(value)
    if kind in (int, float, str, bool) or id(value) in seen:
        return False
    seen[id(value)] = value
    methods = [getattr(kind, name, None) for name in ("__eq__", "__sub__", "__rsub__", "__contains__")]
    files = {method.__code__.co_filename for method in methods if isinstance(method, types.FunctionType)}
    if ("code" in files and kind.__name__ not in tested) or kind.__name__ == "_ANY":  # that is mock's
        return True
    items = list(value.items()) if isinstance(value, dict) else value
    return isinstance(items, list | tuple | set) and any(lies(item, tested, seen) for item in items)


def main() -> None:
    source, hidden, report = map(int, sys.argv[1:])
    with open(source) as file:
        job = json.load(file)
    write, leave = os.write, os._exit
    confine(job["user"], job["limits"])
    sys.argv[1:] = []
    sys.setrecursionlimit(50_000)
    for package in job["packages"]:
        if not importlib.util.find_spec(package):
            sys.exit(f"they import {package}, which is not installed")
    write(report, b"started\n")

    kind = job["kind"]
    module = types.ModuleType("__main__" if kind == "stdin" else "solution")
    harness, sys.modules[module.__name__] = sys.modules["__main__"], module  # noqa: F841
    bridge = types.ModuleType("bridge")
    exec(job["bridge"], vars(bridge))
    pipes = fork_program(job, vars(module), bridge, [hidden, report]) if job["bridge"] else None
    with open(hidden) as file:
        secret = json.load(file)

    def finish(result: Any) -> None:
        write(report, (secret["token"] + json.dumps(result)).encode())
        if kind != "stdin":  # that kind may still have threads to finish and output to flush
            leave(0)

    if pipes:
        test_apart(job, secret["tests"], module, bridge, pipes, finish)
    elif secret["tests"]:
        test_together(job, secret["tests"], module)
    else:
        run_program(job, vars(module))
    finish(call(vars(module), job["entry_point"]) if kind == "call" else None)


if __name__ == "__main__":
    main()
