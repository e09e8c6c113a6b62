"""The error that the command line prints as one message, without a traceback."""

import difflib
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

MOST_LISTED = 40


class HintRLError(Exception):
    """Something that the user can put right. The message names the cause."""


class Outdated(HintRLError):
    """A stored result came from another model, other rows, other code or other settings than those asked for."""

    def __init__(self, cause: str, advice: str, changes: Sequence[str] = ()) -> None:
        self.cause = "\n  ".join([cause, *changes])  # for a caller that mends it, and so has no use for the advice
        separator = "\n" if changes else " "
        super().__init__(self.cause + separator + advice)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known words, or lists them all when they are few and none is near."""
    options = sorted(known)
    if near := difflib.get_close_matches(word, options, n=1):
        return f"Did you mean {near[0]}?"
    if len(options) > MOST_LISTED:
        return f"The nearest are {', '.join(difflib.get_close_matches(word, options, n=3, cutoff=0))}."
    return f"Choose from: {', '.join(options)}."


def how_to_install(extra: str) -> str:
    """hintrl is on no package index, so an extra comes from its source."""
    clone = Path(__file__).parents[1]
    if (clone / "setup.py").exists():
        return f"Install it with: pip install -e {shlex.quote(f'{clone}[{extra}]')}"
    return f"Install it from a clone of hintrl, with: pip install '.[{extra}]'"


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
