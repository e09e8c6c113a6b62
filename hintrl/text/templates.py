"""Prompt templates. Only the named fields are filled, so `\\boxed{}` and JSON need no escaping."""

import re


def fill(template: str, **fields: object) -> str:
    """The template with its fields filled, in one pass: a `{field}` inside a value stays as it is."""
    return re.sub(r"\{(\w+)\}", lambda match: str(fields.get(match[1], match[0])), template)


def cut_middle(text: str, length: int) -> str:
    """The text without its middle, to at most `length` characters.

    An attempt's start shows its approach, and its end its answer.
    """
    mark = " [...] "
    if len(text) <= length or length <= len(mark):
        return text[:length]
    tail = (length - len(mark)) // 2
    return text[: length - len(mark) - tail] + mark + text[len(text) - tail :]
