"""Calls a function in a process of its own, for native code that may hang or abort."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from hintrl.errors import HintRLError
from hintrl.support.logs import show_logs

T = TypeVar("T")


class ChildFailed(HintRLError):
    """The process ended, or passed its deadline, without a result."""


def call_in_child(
    function: Callable[..., T], *arguments: Any, environment: Mapping[str, str], seconds: float | None = None
) -> T:
    """`function(*arguments)`, or the `HintRLError` that it raised. The child writes to this process's stderr."""
    variables = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer")
        command = [sys.executable, "-P", "-m", __name__, str(answer)]
        try:
            done = subprocess.run(command, input=pickle.dumps((function, arguments)), env=variables, timeout=seconds)
        except subprocess.TimeoutExpired as error:
            raise ChildFailed(f"its process gave no result within {seconds:g} s") from error
        if not answer.exists():
            raise ChildFailed(f"its process ended with status {done.returncode}")
        result = pickle.loads(answer.read_bytes())
    if isinstance(result, HintRLError):
        raise result
    return result


def _answer(file: Path) -> None:
    show_logs()
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        result = function(*arguments)
    except HintRLError as error:
        result = HintRLError(str(error))
    file.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
