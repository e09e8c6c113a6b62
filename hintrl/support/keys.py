"""The names of config keys."""

import re

SEVERAL = ("reward.function", "task.tools")  # each may name a list of functions
_IN_MIX = re.compile(r"mix\.[\w-]+\.(.+)")


def outside_mix(key: str) -> str:
    """The key that `mix.NAME.KEY` sets for its source. Any other key is itself."""
    match = _IN_MIX.fullmatch(key)
    return match[1] if match else key
