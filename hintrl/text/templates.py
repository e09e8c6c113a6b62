"""Prompt templates. Only the named fields are filled, so `\\boxed{}` and JSON need no escaping."""

import re


def fill(template: str, **fields: object) -> str:
    """One pass: a `{field}` inside a value stays as it is."""
    return re.sub(r"\{(\w+)\}", lambda match: str(fields.get(match[1], match[0])), template)
