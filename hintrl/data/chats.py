"""Rows that hold a chat: `messages`, a prompt and its completion, ShareGPT's conversations, and Alpaca's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hintrl.data.columns import Fields, Unusable, as_text
from hintrl.data.turns import Turns, Written, parse_messages, parse_reply, parse_schemas
from hintrl.messages import Message

WHOLE_CHATS = ("messages", "conversations", "conversation")  # columns that hold the replies too


class Chat(NamedTuple):
    """What a row's chat adds to its problem."""

    question: str | None = None  # None where it is read from a column of text
    history: Turns = ()
    reply: str = ""  # the last, as a solution
    replies: Turns = ()  # all that follows the question, for supervised training
    tools: tuple[str, ...] = ()
    has_reply: bool = False  # that supervised training could use


def read_chat(fields: Fields, supervised: bool) -> Chat:
    """The question is the last user turn. In a chat that is `supervised`, it is the one before the first reply."""
    name, asked = _question_column(fields)
    is_alpaca = _is_alpaca(fields, name)
    schemas = _schemas(fields, supervised)
    tools = tuple(json.dumps(schema, default=str) for schema in schemas)
    prompt = _alpaca_prompt(fields) if is_alpaca else parse_messages(asked, schemas)
    whole, completion = _worked_turns(fields, name, is_alpaca, schemas)
    prompt = _with_system_column(prompt, fields)

    if supervised and (whole or completion):
        if whole:
            turns = _with_system_column(whole, fields)
            at = _first_answered(turns)
        else:
            turns = prompt or (Message("user", as_text(asked)),)
            at = _last_user(turns)
            turns = (*turns[: at + 1], *map(_as_context, turns[at + 1 :]), *completion)
        replies = _up_to_last_reply(turns[at + 1 :])
        if replies:
            return Chat(turns[at].content, turns[:at], replies[-1].content, replies, tools)

    replies = _up_to_last_reply(whole[_last_user(whole) + 1 :] if whole else completion)
    reply = replies[-1].content.strip() if replies else ""
    has_reply = bool(_up_to_last_reply(whole or completion))
    if not prompt:
        return Chat(reply=reply, tools=tools, has_reply=has_reply)
    at = _last_user(prompt)
    return Chat(prompt[at].content.strip(), prompt[:at], reply, tools=tools, has_reply=has_reply)


def ends_in_result(fields: Fields) -> bool:
    """Whether the row's prompt goes on after its question, with a tool's result. In a whole chat, that is the reply."""
    name, asked = _question_column(fields)
    last = asked[-1:] if isinstance(asked, list) else asked
    turns = () if name in WHOLE_CHATS else parse_messages(last)
    return bool(turns) and turns[-1].role == "tool"


def _schemas(fields: Fields, supervised: bool) -> Sequence[Written]:
    """The row's tools. Outside a supervised chat, such a column may hold anything that a reward function reads."""
    listed = fields["tools"] or fields["functions"]
    if not listed:
        return ()
    try:
        schemas = parse_schemas(listed)
    except Unusable:
        if supervised and fields["tools"]:
            raise
        return ()
    functions = [schema["function"] for schema in schemas]
    are_tools = all(isinstance(one, Mapping) and {"name"} < set(one) for one in functions)
    return schemas if are_tools or (supervised and fields["tools"]) else ()


def _as_context(turn: Message) -> Message:
    """A turn of the prompt, which takes no loss."""
    return replace(turn, is_masked=turn.role == "assistant")


def asking_columns(fields: Fields) -> list[str]:
    """The columns that a chat's question is read from."""
    name = _question_column(fields)[0]
    return [part for part in ("instruction", "input") if part in fields] if _is_alpaca(fields, name) else [name]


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


def _worked_turns(
    fields: Fields, question_column: str, is_alpaca: bool, schemas: Sequence[Written]
) -> tuple[Turns, Turns]:
    """(a whole chat, or else the turns that complete the prompt). Both are empty beside a solution in plain text."""
    has_own_solution = fields.has_column("solution") or parse_messages(fields["target"])
    if has_own_solution:
        solution = parse_messages(fields.find("solution")[1], schemas)
        return (solution if _has_user(solution) else ()), ()

    completion = None
    if is_alpaca:
        completion = fields["output"] if "output" in fields else fields["response"]
    elif question_column == "prompt":
        completion = fields["completion"]
    if completion is not None:
        return (), parse_reply(completion, schemas)

    is_mapped = "question" in fields.mapping and question_column != "prompt"
    names = [question_column, *WHOLE_CHATS] if is_mapped else WHOLE_CHATS
    chats = (parse_messages(fields[name], schemas) for name in names)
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
    """The turns up to the last reply that takes a loss."""
    replies = [(at, turn) for at, turn in enumerate(turns) if turn.role == "assistant" and not turn.is_masked]
    ends = [at + 1 for at, turn in replies if turn.content or turn.calls]
    return turns[: max(ends, default=0)]
