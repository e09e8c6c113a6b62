"""Which of a method's requests a simulation followed. One that hangs on real text may never be made."""

import dis
import inspect
from pathlib import Path
from types import CodeType
from typing import Any

from hintrl.interface.method import Context, Method, Steps
from hintrl.records import Problem

OUR_FOLDER = Path(__file__).parents[1]


class Followed:
    """A method that notes each line at which it, or a part that it yields from, makes a request."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._lines: dict[CodeType, set[int]] = {}

    def __call__(self, problem: Problem, context: Context) -> Steps:
        steps = self._method(problem, context)
        reply = None
        try:
            while True:
                request = steps.send(reply)
                self._note(steps)
                reply = yield request
        except StopIteration as done:
            return done.value

    def missed(self) -> list[str]:
        """The places in a user's code, as FILE:LINE, whose requests were never made."""
        places = set()
        for code, reached in self._lines.items():
            file = Path(code.co_filename)
            if not file.is_relative_to(OUR_FOLDER):
                places |= {(file.name, line) for line in _yielding_lines(code) - reached}
        return [f"{name}:{line}" for name, line in sorted(places)]

    def _note(self, steps: Any) -> None:
        while inspect.isgenerator(steps) and steps.gi_frame:
            self._lines.setdefault(steps.gi_code, set()).add(steps.gi_frame.f_lineno)
            steps = steps.gi_yieldfrom


def _yielding_lines(code: CodeType) -> set[int]:
    yields = [one.positions for one in dis.get_instructions(code) if one.opname == "YIELD_VALUE"]
    return {position.lineno for position in yields if position and position.lineno}
