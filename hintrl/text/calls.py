"""Reads tool calls out of a model's turn, in each of the ways in which chat templates spell them.

A turn is untrusted. Whatever it holds, each call that is read from it can be stored as JSON, and tokenised.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hintrl.messages import Message, ToolCall
from hintrl.support.nesting import is_too_deep
from hintrl.text import thoughts

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
MOST_CALLS = 128  # in one turn
MOST_DEPTH = 32  # of a call's arguments
Schemas = Sequence[Mapping[str, Any]]  # of the tools, as transformers' get_json_schema gives them

_TAG = re.compile(f"{OPEN}|{thoughts.START}|{thoughts.END}")
_AFTER_BROKEN_CALL = re.compile(f"{CLOSE}|(?={OPEN})")
_CLOSING = re.compile(rf"\s*{CLOSE}")
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*[;,]?\s*")
_FUNCTION = re.compile(r"\s*<function=([^>\n]{1,200})>")
_FUNCTION_END = re.compile(r"\s*</function>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]{1,200})>\n?")
# A closing tag ends a value only before another parameter or the function's end. Elsewhere it is the value's text.
_VALUE_END = re.compile(r"(\n?</parameter>)(?=\s*(?:<parameter=|</function>))|<parameter=")
_DECODER = json.JSONDecoder(strict=False)  # models often leave the line breaks of code unescaped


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


class _Unreadable(Exception):
    """Its text is what the model is told."""


Syntax = Callable[[str, Schemas], Turn]
_Reader = Callable[[str, int], tuple[list[ToolCall], int]]  # the calls that start at a place, and where they end


def tagged_json(text: str, schemas: Schemas) -> Turn:
    """Reads `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, the default and Qwen2.5's and Qwen3's."""
    return _between_tags(text, _json_calls)


def tagged_parameters(text: str, schemas: Schemas) -> Turn:
    """Reads `<tool_call><function=NAME><parameter=NAME>...`, which is Qwen3.5's."""
    return _between_tags(text, lambda text, at: _function_calls(text, at, schemas))


def bare_json(text: str, schemas: Schemas) -> Turn:
    """Reads a turn that is only `{"name": ..., "parameters": {...}}`, or several of those, which is Llama 3's."""
    thought, end, spoken = text.partition(thoughts.END) if text.lstrip().startswith(thoughts.START) else ("", "", text)
    body = spoken.strip().removeprefix("<|python_tag|>")
    names = "|".join(re.escape(schema["function"]["name"]) for schema in schemas)
    is_attempt = '"name"' in body and re.search(rf'"(?:parameters|arguments)"\s*:|"name"\s*:\s*"(?:{names})"', body)
    if not (body.startswith("{") and is_attempt):  # other JSON is an answer
        return Turn(text)
    try:
        found, at = _json_calls(body, 0)
        if at < len(body):
            raise _Unreadable("The call is not valid JSON: other text follows it.")
    except _Unreadable as reason:
        return Turn(text, [Malformed(str(reason))])
    return Turn(thought + end, found)


SYNTAXES: tuple[Syntax, ...] = (tagged_json, tagged_parameters, bare_json)


def as_tagged_json(call: ToolCall) -> str:
    body = json.dumps({"name": call.name, "arguments": json.loads(call.arguments)}, ensure_ascii=False)
    return f"{OPEN}\n{body}\n{CLOSE}"


def _between_tags(text: str, read: _Reader) -> Turn:
    """The turn, read from left to right. So a tag inside a call is the call's text, and a call in a thought is none."""
    content = ""
    attempts: list[ToolCall | Malformed] = []
    at = 0
    while tag := _TAG.search(text, at):
        if tag[0] == thoughts.END:  # all before it was a thought
            attempts = []
            end = tag.end()
            content = text[:end]
        elif tag[0] == thoughts.START:
            closes_at = text.find(thoughts.END, tag.end())
            end = len(text) if closes_at < 0 else closes_at + len(thoughts.END)
            content += text[at:end]
        else:
            found, end = _block(text, tag.end(), read)
            attempts += found
            content += text[at : end if isinstance(found[0], Malformed) else tag.start()]
        if len(attempts) > MOST_CALLS:
            return Turn(text, [Malformed(f"A turn may make at most {MOST_CALLS} calls.")])
        at = end
    content += text[at:]
    return Turn(content.strip() if attempts else content, attempts)


def _block(text: str, at: int, read: _Reader) -> tuple[Sequence[ToolCall | Malformed], int]:
    """The attempts of the block whose opening tag ends at that place, and where the block ends."""
    try:
        found, end = read(text, at)
        closing = _CLOSING.match(text, end)
        if not closing:
            raise _Unreadable(f"The call must be followed by {CLOSE}.")
        return found, closing.end()
    except _Unreadable as reason:
        after = _AFTER_BROKEN_CALL.search(text, at)
        is_closed = after and after[0]
        told = str(reason) if is_closed else f"The call does not end with {CLOSE}."
        return [Malformed(told)], after.end() if after else len(text)


def _json_calls(text: str, at: int) -> tuple[list[ToolCall], int]:
    found: list[ToolCall] = []
    while not found or text.startswith("{", at):
        try:
            call, at = _DECODER.raw_decode(text, _skip(_SPACE, text, at))
        except (ValueError, RecursionError) as error:
            raise _Unreadable(f"The call is not valid JSON: {getattr(error, 'msg', 'it is too large')}.") from error
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise _Unreadable('The call must be a JSON object with a "name".')
        found.append(_checked(call["name"], call.get("arguments", call.get("parameters", {}))))
        if len(found) > MOST_CALLS:
            raise _Unreadable(f"A turn may make at most {MOST_CALLS} calls.")
        at = _skip(_SEPARATOR, text, at)
    return found, at


def _function_calls(text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    described = {schema["function"]["name"]: schema["function"] for schema in schemas}
    found = []
    while function := _FUNCTION.match(text, at):
        properties = described.get(function[1], {}).get("parameters", {}).get("properties", {})
        texts, at = _parameters(text, function.end())
        arguments = {name: _value_of(value, properties.get(name, {"type": "string"})) for name, value in texts.items()}
        found.append(_checked(function[1], arguments))
    if not found:
        raise _Unreadable("The call must hold <function=NAME> and </function>.")
    return found, at


def _parameters(text: str, at: int) -> tuple[dict[str, str], int]:
    """The text of each of a function's parameters, and where the function ends."""
    texts = {}
    while parameter := _PARAMETER.match(text, at):
        end = _VALUE_END.search(text, parameter.end())
        if not end or not end[1]:
            raise _Unreadable(f"The parameter {parameter[1]} does not end with </parameter>.")
        if parameter[1] in texts:
            raise _Unreadable(f"The parameter {parameter[1]} is given twice.")
        texts[parameter[1]] = text[parameter.end() : end.start()]
        at = end.end()
    closing = _FUNCTION_END.match(text, at)
    if not closing:
        raise _Unreadable("A function must hold only <parameter=NAME> blocks, and end with </function>.")
    return texts, closing.end()


def _value_of(text: str, schema: Mapping[str, Any]) -> Any:
    """What a parameter's text spells in JSON or in Python. Failing both it stays text, which its type may refuse."""
    if schema.get("nullable") and text.strip() in ("None", "null"):
        return None
    if schema.get("type") == "string":
        return text
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # of escapes in its strings
                return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
            continue
    return text


def _checked(name: str, arguments: Any) -> ToolCall:
    if not isinstance(arguments, dict):
        raise _Unreadable("The call's arguments must be a JSON object.")
    if is_too_deep(arguments, MOST_DEPTH):
        raise _Unreadable(f"The call's arguments are nested more than {MOST_DEPTH} deep.")
    try:
        json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError) as error:
        raise _Unreadable("The call may hold only what JSON does: text, finite numbers, lists and objects.") from error
    return ToolCall(name, json.dumps(arguments))


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at
