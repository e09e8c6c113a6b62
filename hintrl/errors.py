"""The error that the command line prints as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class HintRLError(Exception):
    """Something that the user can put right. The message names the cause."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them when none is near."""
    options = sorted(known)
    if near := difflib.get_close_matches(word, options, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(options)}."


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
