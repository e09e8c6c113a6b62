"""The turns of a chat and its tools' schemas, in each of the ways in which data sets write them."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hintrl.data.columns import (
    TEXT_PARTS,
    Unusable,
    as_text,
    as_written,
    is_empty,
    is_typed_parts,
    structured,
    text_of_part,
)
from hintrl.messages import Message, ToolCall
from hintrl.text import thoughts

Turns = tuple[Message, ...]
Written = Mapping[str, Any]
CALL = "call"  # the role of a turn whose whole content is an assistant's call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), CALL),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "function_response", "ipython"), "tool"),
}
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_FIELDS = ("weight", "loss_weight", "loss_scale", "loss_mask", "loss", "train", "training")
_WEIGHTS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_MEDIA = re.compile(r"image|audio|video|file|document")
_TAGGED_RESULT = re.compile(r"<tool_response>\s*((?:(?!</tool_response>).)*?)\s*</tool_response>\s*", re.DOTALL)


def parse_messages(value: Any, schemas: Sequence[Written] = ()) -> Turns:
    """A chat with `role` and `content`, or with ShareGPT's `from` and `value`. Empty if the value is no chat."""
    if isinstance(value, str) and ("content" in value or "from" in value):
        value = structured(value)
    if not (isinstance(value, list) and value and all(map(_is_message, value))):
        return ()
    if len({bool(written.get("role") or written.get("from")) for written in value}) > 1:
        raise Unusable("the chat has a turn with no role")
    turns: list[Message] = []
    for written in _with_results_in_order(value):
        role = _role(written)
        if role == "tool":
            turns += _results(written)
        elif role == CALL and turns and turns[-1].role == "assistant":
            turns[-1] = _joined(turns[-1], _reply(written, schemas))
        elif role in (CALL, "assistant"):
            turns.append(_reply(written, schemas))
        else:
            turns.append(Message(role, _thought_and_text(_content(written))[1]))
    return tuple(turns)


def parse_reply(value: Any, schemas: Sequence[Written] = ()) -> Turns:
    """The turns that complete a prompt, from a chat, one message, typed parts, or any other value as it is written."""
    if is_typed_parts(value) and not any("role" in part for part in value):
        return (_reply({"role": "assistant", "content": value}, schemas),)
    is_one_message = isinstance(value, Mapping) and "role" in value
    return parse_messages([value] if is_one_message else value, schemas) or (Message("assistant", as_written(value)),)


def parse_schemas(value: Any) -> list[Written]:
    """The tools that a row lists, as transformers writes them."""
    schemas = [_without_nulls(schema) for schema in _listed(value, "tools")]
    return [schema if "function" in schema else {"type": "function", "function": schema} for schema in schemas]


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    is_sharegpt = isinstance(value.get("from"), str) and "value" in value
    return is_sharegpt or any(name in value for name in ("content", "tool_calls", "function_call"))


def _role(written: Written) -> str:
    role = as_text(written.get("role") or written.get("from") or "user").casefold()
    if role not in _ROLES:
        raise Unusable(f"the chat has a turn of the unknown role {role:.40}")
    return _ROLES[role]


def _content(written: Written) -> Any:
    return written.get("value") if written.get("content") is None else written["content"]


def _with_results_in_order(chat: Sequence[Written]) -> Iterator[Written]:
    """The chat with each turn's results in the order of its calls, since a template shows no ids."""
    calls: Sequence[Written] = ()
    for is_result, run in itertools.groupby(chat, key=lambda written: _role(written) == "tool"):
        messages = list(run)
        yield from _ordered_as(calls, messages) if is_result else messages
        calls = () if is_result else _listed(messages[-1].get("tool_calls"), "tool_calls")


def _ordered_as(calls: Sequence[Written], results: list[Written]) -> list[Written]:
    ids = [as_text(call.get("id")) for call in calls]
    answered = [as_text(result.get("tool_call_id")) for result in results]
    if len(calls) > 1 and all(ids) and all(answered):
        if sorted(ids) != sorted(answered):
            raise Unusable("its tool results do not answer its calls one to one, by tool_call_id")
    else:
        ids = [as_text(_function(call).get("name")) for call in calls]
        answered = [as_text(result.get("name")) for result in results]
    if sorted(ids) != sorted(answered):
        return results
    waiting = list(results)
    ordered = []
    for wanted in ids:
        place = answered.index(wanted)
        del answered[place]
        ordered.append(waiting.pop(place))
    return ordered


def _results(written: Written) -> list[Message]:
    """A tool's result. One that comes in tags loses them, since the template adds its own."""
    content = _content(written)
    kinds = [part.get("type") for part in content if isinstance(part, Mapping)] if isinstance(content, list) else []
    is_parts = any(kind in TEXT_PARTS or _MEDIA.match(str(kind)) for kind in kinds)
    if is_parts:
        texts = [_thought_and_text(content)[1]]
    elif isinstance(content, str) and content.strip() and not _TAGGED_RESULT.sub("", content).strip():
        texts = _TAGGED_RESULT.findall(as_written(content))
    else:
        texts = ["" if is_empty(content) else as_written(content)]
    return [Message("tool", text, name=as_text(written.get("name"))) for text in texts]


def _reply(written: Written, schemas: Sequence[Written]) -> Message:
    if _role(written) == CALL:
        thought, text = "", ""
        calls = _listed(_content(written), "calls")
    else:
        thought, text = _thought_and_text(_content(written))
        calls = _listed(written.get("tool_calls") or written.get("function_call"), "tool_calls")
    fields = (_thought_and_text(written.get(name))[1].strip() for name in _THOUGHT_FIELDS)
    thought = thought or next(filter(None, fields), "")
    if thought and not (text.lstrip().startswith(thoughts.START) and thought in text):
        text = f"{thoughts.START}\n{thought}\n{thoughts.END}\n\n{text}"
    return Message("assistant", text, tuple(_call(call, schemas) for call in calls), is_masked=_is_masked(written))


def _joined(reply: Message, following: Message) -> Message:
    """One turn out of a reply and the calls that are written as a turn after it."""
    if reply.is_masked != following.is_masked:
        raise Unusable("only a part of one of its replies is masked")
    return replace(reply, calls=reply.calls + following.calls)


def _is_masked(written: Written) -> bool:
    weights = {as_text(written.get(name)).casefold() for name in _WEIGHT_FIELDS} - {""}
    if weights - set(_WEIGHTS) or written.get("train_detail"):
        raise Unusable("a reply has a weight other than 0 or 1, or a mask for a part of it")
    return not all(_WEIGHTS[weight] for weight in weights)


def _thought_and_text(content: Any) -> tuple[str, str]:
    """What a message's content thinks, and what it says. A mapping that is no typed part is said as JSON."""
    if is_empty(content):
        return "", ""
    if isinstance(content, Mapping) and (content.get("type") in TEXT_PARTS or set(content) == {"text"}):
        content = [content]
    if not isinstance(content, list):
        return "", as_written(content)
    found: dict[bool, list[str]] = {True: [], False: []}
    for part in content:
        kind = (part.get("type") or "text") if isinstance(part, Mapping) else ""
        is_thought = kind in _THOUGHT_FIELDS
        if not is_thought and not str(kind).endswith("text"):
            raise Unusable("the chat has a part that is not text, such as an image")
        text = text_of_part(part)
        if not isinstance(text, str | int | float):
            raise Unusable("the chat has a part whose text is in no known field")
        if _is_masked(part):
            raise Unusable("only a part of one of its replies is masked")
        found[is_thought].append(as_written(text))
    return "\n".join(found[True]).strip(), "\n".join(found[False])


def _function(call: Written) -> Written:
    function = structured(call.get("function") or call)
    return function if isinstance(function, Mapping) else {}


def _call(written: Written, schemas: Sequence[Written]) -> ToolCall:
    function = _function(written)
    given: Any = next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), {})
    arguments = structured(given)
    if not isinstance(arguments, Mapping) or not isinstance(function.get("name"), str):
        raise Unusable("a tool call needs a name, and its arguments as a JSON object")
    if not isinstance(given, str):  # Arrow leaves text alone
        meant = _takes_null(function["name"], schemas)
        arguments = {name: _without_nulls(x) for name, x in arguments.items() if x is not None or name in meant}
    try:
        return ToolCall(function["name"], json.dumps(arguments, default=str, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise Unusable(f"a tool call's arguments are not JSON ({error})") from error


def _takes_null(tool: str, schemas: Sequence[Written]) -> set[str]:
    """The parameters of a tool for which its schema allows null."""
    found = [_function(schema).get("parameters") for schema in schemas if _function(schema).get("name") == tool]
    properties = found[0].get("properties") if found and isinstance(found[0], Mapping) else None
    if not isinstance(properties, Mapping):
        return set()
    return {name for name, kind in properties.items() if re.search(r"'nullable': True|'null'", str(kind))}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each record the fields of all the others in its column, with null for their values."""
    if isinstance(value, Mapping):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _listed(value: Any, name: str) -> Sequence[Written]:
    objects = structured(value) or []
    objects = [objects] if isinstance(objects, Mapping) else objects
    if isinstance(objects, list):
        objects = list(map(structured, objects))
    if not isinstance(objects, list) or not all(isinstance(one, Mapping) for one in objects):
        raise Unusable(f"its {name} are not a list of JSON objects")
    return objects
