"""Rows that hold a chat: `messages`, a prompt and its completion, ShareGPT's conversations, and Alpaca's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hintrl.data.columns import Fields, Unusable, as_text, as_written, is_empty, structured
from hintrl.messages import Message, ToolCall

WHOLE_CHATS = ("messages", "conversations", "conversation")  # columns that hold the replies too
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"},
}
Turns = tuple[Message, ...]


class Chat(NamedTuple):
    """What a row's chat adds to its problem."""

    question: str | None = None  # None where it is read from a column of text
    history: Turns = ()
    reply: str = ""  # the last, as a solution
    replies: Turns = ()  # all that follows the question, for supervised training
    tools: tuple[str, ...] = ()


def read_chat(fields: Fields, supervised: bool) -> Chat:
    """The question is the last user turn. In a chat that is `supervised`, it is the one before the first reply."""
    name, asked = _question_column(fields)
    is_alpaca = _is_alpaca(fields, name)
    prompt = _alpaca_prompt(fields) if is_alpaca else parse_messages(asked)
    whole, completion = _worked_turns(fields, name, is_alpaca)
    prompt = _with_system_column(prompt, fields)

    if supervised and (whole or completion):
        if whole:
            turns = _with_system_column(whole, fields)
            at = _first_answered(turns)
        else:
            turns = prompt or (Message("user", as_text(asked)),)
            at = _last_user(turns)
            turns += completion
        replies = _up_to_last_reply(turns[at + 1 :])
        if replies:
            return Chat(turns[at].content, turns[:at], replies[-1].content, replies, _tool_schemas(fields))

    replies = _up_to_last_reply(whole[_last_user(whole) + 1 :] if whole else completion)
    reply = replies[-1].content.strip() if replies else ""
    if not prompt:
        return Chat(reply=reply)
    at = _last_user(prompt)
    return Chat(prompt[at].content.strip(), prompt[:at], reply)


def asking_columns(fields: Fields) -> list[str]:
    """The columns that a chat's question is read from."""
    name = _question_column(fields)[0]
    return [part for part in ("instruction", "input") if part in fields] if _is_alpaca(fields, name) else [name]


def parse_messages(value: Any) -> Turns:
    """A chat with `role` and `content`, or with ShareGPT's `from` and `value`. Empty if the value is no chat."""
    if isinstance(value, str) and ("content" in value or "from" in value):
        value = structured(value)
    if not (isinstance(value, list) and value and all(map(_is_message, value))):
        return ()
    return tuple(map(_message, value))


def _question_column(fields: Fields) -> tuple[str, Any]:
    name, value = fields.find("question")
    if name or "question" in fields.mapping:
        return name, value
    return next(((name, fields[name]) for name in WHOLE_CHATS if fields[name] is not None), ("", None))


def _is_alpaca(fields: Fields, question_column: str) -> bool:
    """Whichever of its columns was found or mapped as the question, that is only a part."""
    has_parts = isinstance(fields["instruction"], str) and not parse_messages(fields["input"])
    is_part = question_column in ("", "instruction", "input")
    return has_parts and (is_part or (question_column == "text" and "question" not in fields.mapping))


def _alpaca_prompt(fields: Fields) -> Turns:
    parts = [as_text(fields["instruction"]), as_text(fields["input"])]
    return (Message("user", "\n\n".join(filter(None, parts))),)


def _worked_turns(fields: Fields, question_column: str, is_alpaca: bool) -> tuple[Turns, Turns]:
    """(a whole chat, or else the turns that complete the prompt). Both are empty beside a solution in plain text."""
    has_own_solution = fields.has_column("solution") or parse_messages(fields["target"])
    if has_own_solution:
        solution = parse_messages(fields.find("solution")[1])
        return (solution if _has_user(solution) else ()), ()

    completion = None
    if is_alpaca:
        completion = fields["output"] if "output" in fields else fields["response"]
    elif question_column == "prompt":
        completion = fields["completion"]
    if completion is not None:
        return (), parse_messages(completion) or (Message("assistant", as_written(completion)),)

    is_mapped = "question" in fields.mapping and question_column != "prompt"
    chats = (parse_messages(fields[name]) for name in ([question_column] if is_mapped else []) + list(WHOLE_CHATS))
    return next(filter(_has_user, chats), ()), ()


def _with_system_column(turns: Turns, fields: Fields) -> Turns:
    system = fields["system"]
    if turns and turns[0].role != "system" and isinstance(system, str):
        return (Message("system", system), *turns)
    return turns


def _has_user(turns: Turns) -> bool:
    return any(turn.role == "user" for turn in turns)


def _last_user(turns: Turns) -> int:
    if not _has_user(turns):
        raise Unusable("the chat has no user turn")
    return max(at for at, turn in enumerate(turns) if turn.role == "user")


def _first_answered(turns: Turns) -> int:
    """The first user turn that has a reply, or else the last one."""
    answered = (at for at in range(len(turns) - 1) if turns[at].role == "user" and turns[at + 1].role == "assistant")
    return next(answered, _last_user(turns))


def _up_to_last_reply(turns: Turns) -> Turns:
    ends = [at + 1 for at, turn in enumerate(turns) if turn.role == "assistant" and (turn.content or turn.calls)]
    return turns[: max(ends, default=0)]


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return "content" in value or "tool_calls" in value or (isinstance(value.get("from"), str) and "value" in value)


def _message(written: Mapping[str, Any]) -> Message:
    role = as_text(written.get("role") or written.get("from") or "user").casefold()
    if role not in _ROLES:
        raise Unusable(f"the chat has a turn of the unknown role {role:.40}")
    content = written.get("content", written.get("value"))
    if isinstance(content, list) and any(map(_is_other_than_text, content)):
        raise Unusable("the chat has a part that is not text, such as an image")
    text = "" if is_empty(content) else as_written(content)
    thought = as_text(written.get("reasoning_content"))
    if thought:
        text = f"<think>\n{thought}\n</think>\n\n{text}"
    calls = tuple(map(_call, _listed(written.get("tool_calls"), "tool_calls")))
    return Message(_ROLES[role], text, calls, as_text(written.get("name")) if _ROLES[role] == "tool" else "")


def _is_other_than_text(part: Any) -> bool:
    return isinstance(part, Mapping) and not str(part.get("type", "text")).endswith("text")


def _call(written: Mapping[str, Any]) -> ToolCall:
    function = written.get("function") or written
    arguments = structured(function.get("arguments") or {}) if isinstance(function, Mapping) else None
    if not isinstance(arguments, Mapping) or not isinstance(function.get("name"), str):
        raise Unusable("a tool call needs a name, and its arguments as a JSON object")
    return ToolCall(function["name"], json.dumps(arguments, default=str))


def _tool_schemas(fields: Fields) -> tuple[str, ...]:
    schemas = _listed(fields["tools"], "tools")
    wrapped = [schema if "function" in schema else {"type": "function", "function": schema} for schema in schemas]
    return tuple(json.dumps(schema, default=str) for schema in wrapped)


def _listed(value: Any, name: str) -> Sequence[Mapping[str, Any]]:
    objects = structured(value) or []
    if not isinstance(objects, list) or not all(isinstance(one, Mapping) for one in objects):
        raise Unusable(f"its {name} are not a list of JSON objects")
    return objects
