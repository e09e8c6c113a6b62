"""Adds up the TPU compiler's own estimates of cycles, which it writes beside each operation of a compiled program.

Its `cost_analysis` counts a loop's body once, so here each is multiplied by its trips. The compiler has no estimate
for a Pallas kernel or for traffic between chips.
"""

import functools
import re

_COMPUTATION = re.compile(r"^(ENTRY )?(%[\w.-]+) .*?\{\n(.*?)^\}$", re.MULTILINE | re.DOTALL)
_LOOP = re.compile(r" while\(.*?condition=(%[\w.-]+), body=(%[\w.-]+)")
_BOUND = re.compile(r"(%[\w.-]+) = s32\[\]\S* constant\((\d+)\)")


def estimated_cycles(program: str, open_trips: float = 1) -> float:
    """For one chip. A loop whose bound is not a constant is taken to make `open_trips` trips."""
    found = _COMPUTATION.findall(program)
    bodies = {name: body for _, name, body in found}

    def trips(condition: str) -> float:
        text = bodies[condition]
        bounds = (int(n) for name, n in _BOUND.findall(text) if re.search(rf"{re.escape(name)}\), direction=LT", text))
        return next(bounds, open_trips)

    @functools.cache
    def cycles(name: str) -> float:
        own = sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', bodies[name])))
        return own + sum(trips(condition) * cycles(body) for condition, body in _LOOP.findall(bodies[name]))

    return cycles(next(name for entry, name, _ in found if entry))
