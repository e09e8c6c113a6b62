"""Reads hints out of a model's reply."""

import json
import re
from typing import Any

from hintrl.text.answers import after_thinking

LEVEL_KEYS = ("level_1", "level_2", "level_3")
# JSON would read \frac, \times, \beta and \neq as control characters. Only these escapes are taken as JSON's.
_ESCAPE = re.compile(r'(\\(?:["\\/]|u[0-9a-fA-F]{4}|n(?!(?:e|eq|u|i|ot|otin|abla|eg|mid|leq|geq|ewline)\b)))|\\')


def json_objects(reply: str) -> list[dict[str, Any]]:
    """The JSON objects among a reply's prose and code fences, last first. LaTeX in them keeps its backslashes."""
    text = _ESCAPE.sub(lambda match: match[1] or "\\\\", after_thinking(reply))
    decoder, found = json.JSONDecoder(strict=False), []
    for start in re.finditer(r'\{\s*"', text):
        try:
            found.append(decoder.raw_decode(text, start.start())[0])
        except (ValueError, RecursionError):
            continue  # the caller counts a reply that holds none
    return found[::-1]


def is_hint(value: Any) -> bool:
    """Small models echo the format's own dots."""
    return isinstance(value, str) and bool(value.strip(". \n"))


def parse_levels(reply: str) -> list[str] | None:
    for found in json_objects(reply):
        if all(is_hint(found.get(key)) for key in LEVEL_KEYS):
            return [found[key].strip() for key in LEVEL_KEYS]
    return None


def parse_verdict(reply: str) -> str:
    """Why the judge rates a hint LOW; empty if it rates it HIGH."""
    verdict = re.search(r"\b(HIGH|LOW)\b", reply) or re.match(r"\W*(high|low)\b", reply, re.IGNORECASE)
    if not verdict:
        return "the judge gave no rating"
    return "" if verdict[1].upper() == "HIGH" else reply[verdict.end() :].strip(" *.:,-\n") or "it was rated LOW"
