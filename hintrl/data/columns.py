"""Finds a row's fields under the names that public data sets give them."""

import ast
import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hintrl.errors import HintRLError, suggest
from hintrl.support.nesting import MAX_DEPTH, is_too_deep

# The first name that a row fills is taken. A dot reaches into a nested value.
NAMES = {
    "id": ("id", "task_id", "question_id", "unique_id", "idx"),
    "question": (
        *("question", "problem", "q", "question_content", "instruct_prompt", "prompt"),
        *("query", "messages", "input", "text"),
    ),
    "answer": (
        *("reward_model.ground_truth", "final_answer", "ground_truth", "answer", "target", "a"),
        *("answerkey", "correct_answer", "gold", "expected_answer", "answer_index", "golden_answers", "answers"),
    ),
    "solution": ("solution", "reference_solution", "cot_content"),
    "hints": ("abstract_hint", "hint", "hints"),
    "choices": ("choices", "options"),
}
LEVELS = ("level_1", "level_2", "level_3")
TEXT_PARTS = ("text", "input_text", "output_text")
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_ADJACENT_STRINGS = re.compile(r"""\[\s*(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\s+['"]""")


class Unusable(Exception):
    """The row is set aside, for this reason."""


class Ambiguous(Exception):
    """The file is refused, for this reason."""


@functools.lru_cache(maxsize=4096)
def normal_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().rstrip(":*").strip().casefold())


def parse_mapping(text: str) -> dict[str, str]:
    """The column of each field, from text such as "question=Frage,answer=meta.gold"."""
    mapping = {}
    for pair in filter(str.strip, text.split(",")):
        role, equals, column = (part.strip() for part in pair.partition("="))
        if not equals or not column:
            raise HintRLError(f"Columns are mapped as question=NAME,answer=NAME, not as {pair!r}.")
        if role not in (*NAMES, "hint"):
            raise HintRLError(f"A column cannot be mapped to {role!r}. {suggest(role, NAMES)}")
        mapping["hints" if role == "hint" else role] = normal_name(column)
    return mapping


def names_question(cells: Sequence[str], mapping: Mapping[str, str]) -> bool:
    known = {*NAMES["question"], "completion", "instruction", "conversations", mapping.get("question")}
    return any(normal_name(cell) in known for cell in cells)


def is_empty(value: Any) -> bool:
    """0 and False are values. NaN is how pandas writes none."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value)) or value in ([], {})


def as_text(value: Any) -> str:
    if is_empty(value):
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return as_written(value).strip()


def as_written(value: Any) -> str:
    """Text as it stands, the text of a message's typed parts, or any other list or mapping as JSON."""
    if is_typed_parts(value):
        texts = [text_of_part(part) if part["type"] in TEXT_PARTS else part.get("text") for part in value]
        value = "\n".join(str(text) for text in texts if text is not None)
    elif isinstance(value, list | tuple | Mapping):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return str(value).replace("\r\n", "\n")


def is_typed_parts(value: Any) -> bool:
    """Whether a value is content in typed parts, such as [{"type": "text", "text": "..."}]."""
    is_list = isinstance(value, list) and all(isinstance(part, Mapping) and "type" in part for part in value)
    return is_list and any("text" in part or part["type"] in TEXT_PARTS for part in value)


def text_of_part(part: Mapping[str, Any]) -> Any:
    """A typed part's text, or None if it has none."""
    names = ("text", "value", "content", part.get("type"))
    return next((part[name] for name in names if isinstance(name, str) and part.get(name) is not None), None)


def structured(value: Any) -> Any:
    """A list or mapping that a table holds as text, in JSON or as Python prints it. Other values pass through."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if _ADJACENT_STRINGS.match(value):  # Python would join them into one
        raise Ambiguous("a list was saved as NumPy prints it, without commas. Save the file as JSON lines or Parquet")
    for parse in (json.loads, ast.literal_eval):
        try:
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if value.count("[") + value.count("{") > MAX_DEPTH and is_too_deep(parsed):
            raise Ambiguous(f"a value is nested deeper than the limit of {MAX_DEPTH} levels")
        return parsed
    return value


def as_messages(value: Any) -> list[Mapping[str, Any]] | None:
    """A chat as `role` and `content`, from that form or from ShareGPT's. None if the value is no chat."""
    if isinstance(value, str) and ("content" in value or "from" in value):
        value = structured(value)
    if not (isinstance(value, list) and value and all(isinstance(message, Mapping) for message in value)):
        return None
    if all("content" in message for message in value):
        return value
    if all(isinstance(message.get("from"), str) and "value" in message for message in value):
        return [{"role": _ROLES.get(m["from"], m["from"]), "content": m["value"]} for m in value]
    return None


def as_texts(value: Any) -> tuple[str, ...]:
    """A list of texts, or one."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*['"\]]""", value):
        value = structured(value)
    is_several = isinstance(value, list | tuple) and not is_typed_parts(value)
    return tuple(filter(None, map(as_text, value if is_several else [value])))


class Fields:
    """One row, whatever the letter case and spacing of its column names."""

    def __init__(self, row: Mapping[str, Any], mapping: Mapping[str, str]) -> None:
        self.row, self.mapping = row, mapping
        self._values = {normal_name(name): value for name, value in row.items()}
        self._twins: set[str] = set()
        if len(self._values) < len(row):
            self._twins = {normal_name(name) for name, x in row.items() if x != self._values[normal_name(name)]}

    def __contains__(self, name: str) -> bool:
        return name in self._values or name.partition(".")[0] in self._values

    def __getitem__(self, name: str) -> Any:
        """The row's value for that name, or None where it has nothing."""
        if name in self._twins:
            raise Ambiguous(f"two columns are both named {name}, apart from letter case, and they differ")
        value = self._values.get(name)
        if value is None and "." in name:
            outer, _, inner = name.partition(".")
            nested = structured(self._values.get(outer))
            return Fields(nested, {})[inner] if isinstance(nested, Mapping) else None
        return None if is_empty(value) else value

    def names(self, role: str) -> Sequence[str]:
        return (self.mapping[role],) if role in self.mapping else NAMES[role]

    def has_column(self, role: str) -> bool:
        return any(name in self for name in self.names(role))

    def find(self, role: str) -> tuple[str, Any]:
        """The first column that fills `role`, and its value."""
        for name in self.names(role):
            if name in self and (value := self[name]) is not None:
                return name, value
        return "", None
