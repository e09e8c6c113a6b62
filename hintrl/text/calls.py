"""Reads tool calls out of a model's turn, in each of the ways in which chat templates spell them."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hintrl.messages import Message, ToolCall

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
Schemas = Sequence[Mapping[str, Any]]  # of the tools, as transformers' get_json_schema gives them

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class Malformed(NamedTuple):
    """An attempt at a call that cannot be read."""

    reason: str


class Turn(NamedTuple):
    content: str  # the text, without the calls that could be read
    attempts: Sequence[ToolCall | Malformed] = ()

    @property
    def message(self) -> Message:
        calls = tuple(attempt for attempt in self.attempts if isinstance(attempt, ToolCall))
        return Message("assistant", self.content, calls)


Syntax = Callable[[str, Schemas], Turn]


def tagged_json(text: str, schemas: Schemas) -> Turn:
    """Reads `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, the default and Qwen2.5's and Qwen3's."""
    return _between_tags(text, _json_call)


def tagged_parameters(text: str, schemas: Schemas) -> Turn:
    """Reads `<tool_call><function=NAME><parameter=NAME>...`, which is Qwen3.5's."""
    return _between_tags(text, lambda body: _parameters_call(body, schemas))


def bare_json(text: str, schemas: Schemas) -> Turn:
    """A turn that is only `{"name": ..., "parameters": {...}}`: Llama 3's."""
    body = text.strip().removeprefix("<|python_tag|>")
    if not (body.startswith("{") and '"name"' in body):
        return Turn(text)
    attempt = _json_call(body)
    return Turn(text if isinstance(attempt, Malformed) else "", [attempt])


SYNTAXES: tuple[Syntax, ...] = (tagged_json, tagged_parameters, bare_json)


def as_tagged_json(call: ToolCall) -> str:
    body = json.dumps({"name": call.name, "arguments": json.loads(call.arguments)}, ensure_ascii=False)
    return f"{OPEN}\n{body}\n{CLOSE}"


def _between_tags(text: str, read: Callable[[str], ToolCall | Malformed]) -> Turn:
    content, *pieces = text.split(OPEN)
    attempts = []
    for piece in pieces:
        body, closed, after = piece.partition(CLOSE)
        attempt = read(body) if closed else Malformed(f"The call does not end with {CLOSE}.")
        attempts.append(attempt)
        content += OPEN + piece if isinstance(attempt, Malformed) else after
    return Turn(content.strip() if attempts else content, attempts)


def _json_call(body: str) -> ToolCall | Malformed:
    try:
        call = json.loads(body, strict=False)  # models often leave the line breaks of code unescaped
    except (ValueError, RecursionError) as error:
        return Malformed(f"The call is not valid JSON: {error}.")
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return Malformed('The call must be a JSON object with a "name".')
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, dict):
        return Malformed("The call's arguments must be a JSON object.")
    return ToolCall(call["name"], json.dumps(arguments))


def _parameters_call(body: str, schemas: Schemas) -> ToolCall | Malformed:
    function = _FUNCTION.fullmatch(body)
    if not function:
        return Malformed("The call must hold <function=NAME> and </function>.")
    name = function[1]
    described = {schema["function"]["name"]: schema["function"] for schema in schemas}
    properties = described.get(name, {}).get("parameters", {}).get("properties", {})
    arguments = {}
    for parameter, text in _PARAMETER.findall(function[2]):
        is_text = properties.get(parameter, {}).get("type", "string") == "string"
        arguments[parameter] = text if is_text else _value_of(text)
    return ToolCall(name, json.dumps(arguments, default=str))


def _value_of(text: str) -> Any:
    """What the text spells in JSON or in Python. Failing both, the tool gets the text, and may object."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text
