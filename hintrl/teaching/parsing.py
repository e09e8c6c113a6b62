"""Reads hints out of a model's reply."""

import json
import re
from collections.abc import Sequence
from typing import Any

from hintrl.text.answers import after_thinking

LEVEL_KEYS = ("level_1", "level_2", "level_3")
LEVELS_PARSER = "hintrl.teaching.parsing:parse_levels"
# JSON would read \frac, \times, \beta and \neq as control characters. Only these escapes are taken as JSON's.
_ESCAPE = re.compile(r'(\\(?:["\\/]|u[0-9a-fA-F]{4}|n(?!(?:e|eq|u|i|ot|otin|abla|eg|mid|leq|geq|ewline)\b)))|\\')
# Not a list's number, an abbreviation, or a point at the very end that a digit might have followed.
_SENTENCE_END = re.compile(r"(?<!^\d)(?<!\b[ei]\.[ge])[.!?][\"”)*]*(?=\s)|(?<!\d)[.!?]\Z|[。！？]", re.MULTILINE)
_PRICE = re.compile(r"\\\$|\$\d[\d,.]*(?![^$\n]*\S\$(?!\d))")
# As in "Hint:", "**Revised hint:**" or "The hint for this problem is:".
_HINT_HEADING = re.compile(
    r"\A[#* ]*(?:here(?:['’]s| is) )?(?:(?:an?|the|my) )?(?:\w+ )?hint\b(?: \w+){0,9}\**:\**\s*", re.IGNORECASE
)
_QUOTED = re.compile(r'["“]([^"“”]*)["”]')
_PAIRS = ((r"\(", r"\)"), (r"\[", r"\]"), ("{", "}"))


def json_objects(reply: str) -> list[dict[str, Any]]:
    """The JSON objects among a reply's prose and code fences, last first. LaTeX in them keeps its backslashes."""
    text = _ESCAPE.sub(lambda match: match[1] or "\\\\", after_thinking(reply))
    decoder = json.JSONDecoder(strict=False)
    found = []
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


def parse_tagged_hint(reply: str) -> str:
    """What stands in the reply's last <hint> tags, or ""."""
    before_end, has_end, _ = after_thinking(reply).rpartition("</hint>")
    _, has_start, hint = before_end.rpartition("<hint>")
    return hint.strip() if has_start and has_end and is_hint(hint) else ""


def parse_plain_hint(reply: str) -> str:
    """The whole reply, without a heading that calls it a hint, or quotation marks around it."""
    hint = _HINT_HEADING.sub("", after_thinking(reply).strip())
    if quoted := _QUOTED.fullmatch(hint):
        hint = quoted[1].strip()
    return hint if is_hint(hint) else ""


def after_heading(reply: str, heading: str) -> str:
    """What follows the last such heading, as "Mistake:", in any case and with any Markdown; "" if there is none."""
    *before, rest = re.split(rf"{re.escape(heading.rstrip(':'))}s?\**:\**", reply, flags=re.IGNORECASE)
    return rest.strip() if before else ""


def keys_for(parser: str) -> Sequence[str]:
    """The keys to hold a reply to. A user's parser may want another format."""
    return LEVEL_KEYS if parser == LEVELS_PARSER else ()


def from_label(reply: str, labels: Sequence[str]) -> str:
    """The reply from its first label on, or "". Only at the start may a label be in another case."""
    either = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    if not (found := re.search(rf"(?<!\w)({either})(?!\w)", reply) or re.match(rf"(?i)\W*({either})(?!\w)", reply)):
        return ""
    label = found[1] if found[1] in labels else next(x for x in labels if x.lower() == found[1].lower())
    return label + reply[found.end() :]


def whole_sentences(text: str) -> str:
    """The text as far as its last whole sentence that leaves no formula or code open; "" if there is none."""
    unpriced = _PRICE.sub(lambda price: " " * len(price[0]), text)
    for end in reversed(list(_SENTENCE_END.finditer(text))):
        kept = text[: end.end()]
        unpaired = any(unpriced[: end.end()].count(mark) % 2 for mark in ("$", "$$", "`"))
        if not unpaired and all(kept.count(opening) <= kept.count(closing) for opening, closing in _PAIRS):
            return kept
    return ""
