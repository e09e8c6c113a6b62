"""The limit on how deeply a value may be nested. Beyond it, printing or storing the value would exhaust the stack."""

from collections.abc import Mapping
from typing import Any

MAX_DEPTH = 64
_CONTAINERS = (dict, list, tuple, Mapping)


def is_too_deep(value: Any, limit: int = MAX_DEPTH) -> bool:
    """Whether a value has more levels of lists and mappings than that. One that holds itself has."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(limit):
        children = (x.values() if isinstance(x, Mapping) else x for x in level)
        level = list({id(x): x for some in children for x in some if isinstance(x, _CONTAINERS)}.values())
        if not level:
            return False
    return True
