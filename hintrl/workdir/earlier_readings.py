"""What earlier releases made of a data file. By that, a stored fingerprint tells a better reading from an edit."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hintrl.data import choices
from hintrl.data.benchmarks import read_named
from hintrl.data.columns import NAMES, Fields, Unusable, as_messages, as_text, is_typed_parts, normal_name, structured
from hintrl.data.golds import listed_answers, read_answer
from hintrl.data.layouts import Reading
from hintrl.data.order import fingerprint
from hintrl.data.reader import NothingUsable, understand, whole_problem
from hintrl.errors import HintRLError
from hintrl.records import Problem

_CHAT_COLUMNS = ("conversations", "conversation", "completion", "output", "response", "target", *NAMES["solution"])
_ROLES_THEN = ("system", "user", "assistant", "tool", "developer", "human", "gpt", "model", "observation")


def earlier_readings(source: str, root: str = "", **options: Any) -> list[list[Problem]]:
    """A data set's problems, in each way that it was ever read. Valid UTF-8 was sometimes taken for Windows-1252."""
    readings = []
    for read_row in (understand, read_row_as_third_release):
        with contextlib.suppress(NothingUsable):  # then it was never read so
            readings.append(read_named(source, root, read_row=read_row, **options).problems)
    options = {**options, "read_row": read_row_as_third_release}
    datasets = []
    for encoding in [options["encoding"]] if options.get("encoding") else ["", "cp1252"]:
        with contextlib.suppress(HintRLError):
            datasets.append(read_named(source, root, **{**options, "encoding": encoding, "chats": False}))
    readings += [dataset.problems for dataset in datasets[:1]]
    for dataset in datasets:
        then = [_as_read_then(problem, Fields(problem.columns, dataset.mapping)) for problem in dataset.problems]
        readings.append([problem for problem in then if problem])
    return list({fingerprint(reading): reading for reading in readings}.values())


def _as_read_then(problem: Problem, fields: Fields) -> Problem | None:
    """The problem as it was once read, or None if its row was set aside."""
    if problem.tests:
        return None if "test" in fields and "entry_point" not in fields and problem.tests.entry_point else problem
    asked = fields.find("question")[1]
    if isinstance(asked, list) and not all(isinstance(m, Mapping) and _is_plain(m.get("content", [])) for m in asked):
        return None

    answer = problem.answer
    written = read_answer(fields)[0]
    listed = choices.listed_options(fields)
    if listed and written.strip("().").upper() != answer and choices.label_in(listed, written):
        return None
    if problem.choices and not listed and "incorrect_answer_1" not in fields:
        answer = written
    stored_answer = fields.find("answer")[1]
    if isinstance(stored_answer, list) and not as_messages(stored_answer) and not all(map(_is_plain, stored_answer)):
        answer = ", ".join(map(_as_python_prints, stored_answer))

    hints = structured(fields.find("hints")[1])
    hints = hints if isinstance(hints, list) else [hints]
    if not all(map(_is_plain, hints)) and not isinstance(fields.find("hints")[1], str):
        printed = tuple(filter(None, map(_as_python_prints, hints)))
        problem = replace(problem, hints=printed, levels=problem.levels or (printed if len(printed) > 1 else ()))
    return replace(problem, answer=answer, solution=_solution_then(fields) or problem.solution)


def _solution_then(fields: Fields) -> str:
    """The solution as it was once read: the last message, or the first item as printed. "" if as today."""
    value = fields.find("solution")[1]
    if "solution" not in fields.mapping and as_messages(fields["target"]):
        value = fields["target"]
    if isinstance(value, str) and as_messages(value):
        if "content" not in value:
            return as_text(value)
        value = structured(value)
    if isinstance(value, list) and all(isinstance(m, Mapping) and "content" in m for m in value):
        return _as_python_prints(value[-1]["content"])
    first = value[0] if isinstance(value, list) else value
    return "" if _is_plain(first) else _as_python_prints(first)


def _is_plain(value: Any) -> bool:
    return not isinstance(value, list | tuple | Mapping)


def _as_python_prints(value: Any) -> str:
    return as_text(value) if _is_plain(value) else str(value)


def read_row_as_third_release(fields: Fields, where: str, reading: Reading) -> Problem | Unusable:
    """The row as release 21d0ba8 read it. It is written again without what that release could not see."""
    try:
        row = {name: _cell_then(normal_name(name), value, fields) for name, value in fields.row.items()}
    except Unusable as reason:
        return reason
    if "answer" not in fields.mapping:
        row = {name: value for name, value in row.items() if normal_name(name) not in ("answers", "golden_answers")}
    then = Fields(row, fields.mapping)
    written = then.find("answer")[1]
    if isinstance(written, Mapping):
        return Unusable("the answer is neither text, a number nor a list")
    found = whole_problem(then, where, replace(reading, answer_lists="all", needs_question=False))
    if isinstance(found, Unusable):
        return found
    if found.tests and found.tests.preamble and f"def {found.tests.entry_point}" not in found.tests.preamble:
        found = _with_prompt_as_question(found, then)
    if isinstance(written, str) and written.lstrip().startswith("{") and listed_answers(then):  # then it was only text
        found = replace(found, answer=as_text(written))
    if not found.question and reading.needs_question:
        return Unusable("the question is empty")
    return replace(found, replies=tuple(replace(reply, is_masked=False) for reply in found.replies))


def _with_prompt_as_question(problem: Problem, fields: Fields) -> Problem:
    name, asked = fields.find("question")
    return replace(problem, question=as_text(asked)) if name == "prompt" and "test" in fields else problem


def _cell_then(name: str, value: Any, fields: Fields) -> Any:
    if name not in (*NAMES["question"], *NAMES["choices"], *_CHAT_COLUMNS, *fields.mapping.values()):
        return value
    if name in ("completion", "output", "response") and (isinstance(value, Mapping) or is_typed_parts(value)):
        return _content_then(value)
    items = structured(value)
    if not (isinstance(items, list) and items and all(isinstance(item, Mapping) for item in items)):
        return value
    if name in fields.names("choices"):
        return list(map(as_text, items))
    is_chat = all("content" in item or "tool_calls" in item or {"from", "value"} <= set(item) for item in items)
    if not is_chat:
        return value
    messages = list(map(_message_then, items))
    has_user = any(message["role"] in ("user", "human") for message in messages)
    is_lone_solution = name in ("target", *fields.names("solution")) and not has_user
    return [{**message, "reasoning_content": None} for message in messages] if is_lone_solution else messages


def _content_then(content: Any) -> Any:
    if is_typed_parts(content) and any("text" in part for part in content):
        return "\n".join(str(part["text"]) for part in content if part.get("text") is not None)
    return content if _is_plain(content) or not content else json.dumps(content, ensure_ascii=False, default=str)


def _message_then(written: Mapping[str, Any]) -> dict[str, Any]:
    role = as_text(written.get("role") or written.get("from") or "user").casefold()
    content = written.get("content", written.get("value"))
    parts = [part for part in content if isinstance(part, Mapping)] if isinstance(content, list) else []
    if role not in _ROLES_THEN or not all(str(part.get("type", "text")).endswith("text") for part in parts):
        raise Unusable("the chat has an unknown role, or a part that is not text")
    content = _content_then(content)
    if role in ("tool", "observation") and str(content).lstrip().startswith("<tool_response>"):
        content = [{"type": "text", "text": content}]  # as a part, it keeps its tags
    calls = structured(written.get("tool_calls")) or []
    functions = [call.get("function") or call for call in calls if isinstance(call, Mapping)]
    as_json = [{"name": one.get("name"), "arguments": _arguments_then(one)} for one in functions]
    kept = {name: written.get(name) for name in ("reasoning_content", "name")}
    return {"role": role, "content": content, "tool_calls": as_json, **kept}


def _arguments_then(function: Mapping[str, Any]) -> str:
    """A call's arguments as text, in which their nulls stay."""
    return json.dumps(structured(function.get("arguments") or {}), default=str)
