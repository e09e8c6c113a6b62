"""Finds the final answer in a response."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_AFTER_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S[^\n]*)")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:/\d+)?|(?<!\w)\.\d+")


def last_box(text: str) -> str | None:
    found = None
    for start in _BOX.finditer(text):
        depth = 1
        for brace in _BRACE.finditer(text, start.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                found = text[start.end() : brace.start()].strip()
                break
    return found or None


def extract(text: str, last_number: bool = False) -> str | None:
    """The last box, else what follows the last `####`, else (if allowed) the last number."""
    if box := last_box(text):
        return box
    if marked := _AFTER_HASHES.findall(text):
        return marked[-1].strip()
    numbers = _NUMBER.findall(text) if last_number else []
    return numbers[-1] if numbers else None
