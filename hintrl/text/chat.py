"""A model's chat format: the ids of a prompt, the joints between its turns, and its way of calling tools.

What the model wrote is never rendered again. A template would move token borders, respell a call's JSON, and drop
earlier thinking. So the joint after a turn is cut from a small stand-in chat, and appended.
"""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jinja2

from hintrl.errors import HintRLError, first_line
from hintrl.messages import Message, ToolCall
from hintrl.text import calls, thoughts
from hintrl.text.calls import Syntax, Turn
from hintrl.text.thoughts import ThoughtFrame
from hintrl.text.tokenizer import Tokenizer

Tokens = tuple[int, ...]
Tools = tuple[str, ...]  # the JSON schema of each

# The default format, for a template that has none. docs/tasks.md shows it.
TOOLS_PREAMBLE = (
    "You can use these tools:\n{tools}\n\n"
    "To use one, write its name and arguments in this form, and then end your turn to get the result:\n"
    '<tool_call>\n{{"name": "NAME", "arguments": {{"ARGUMENT": VALUE}}}}\n</tool_call>'
)
RESULT = "<tool_response>\n{result}\n</tool_response>"

# Llama 3.2's and SmolLM3's templates would print today's date, and a run resumed tomorrow would see other prompts.
_TEMPLATE_DATE = datetime.datetime(2024, 7, 26)
_MARK = "hintrl0mark"
_QUESTION = Message("user", "?")


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, use_template: bool, thinking: bool) -> None:
        self._tokenizer = tokenizer
        self._template = str(tokenizer.inner.chat_template or "") if use_template else ""
        self._thinking = thinking

    @functools.cached_property
    def own_syntax(self) -> Syntax | None:
        """The template's way of spelling calls. None unless it shows tools, calls and results, and we can read it."""
        if not self._template:
            return None
        parameters = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}}
        tool = {"type": "function", "function": {"name": "echo0", "description": "Echoes.", "parameters": parameters}}
        call = ToolCall("echo0", json.dumps({"text": "a"}))
        chat = [_QUESTION, Message("assistant", calls=(call,)), Message("tool", _MARK, name=call.name)]
        try:
            shows_tools = call.name in self._apply_template(chat[:1], (json.dumps(tool),))
            shows_results = _MARK in self._apply_template(chat)
            spelt = self._as_template_spells(chat[1])
        except HintRLError:  # it knows no such roles
            return None
        readers = (syntax for syntax in calls.SYNTAXES if list(syntax(spelt, [tool]).attempts) == [call])
        return next(readers, None) if shows_tools and shows_results else None

    @functools.cached_property
    def thought_frame(self) -> ThoughtFrame:
        if thoughts.START not in self._template:
            return ThoughtFrame()
        return ThoughtFrame.of(
            prompt=self._apply_template([_QUESTION]),
            followed_by=lambda turn: self._apply_to_dicts([_QUESTION.as_dict(), turn], (), then_model=False),
        )

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        """The ids up to where the model starts to write. The last message is taken to be protected already."""
        earlier = [self._protected(message) for message in messages[:-1]]
        text = self._render([*earlier, messages[-1]], tools)
        start_ids = () if self._template else self._tokenizer.start_ids
        return (*start_ids, *self._tokenizer.encode(text))

    def joint(self, last_token: int, following: Sequence[Message]) -> Tokens:
        """The ids between a turn that ended in `last_token` and the model's next. They hold the `following`."""
        turn = Message("assistant", _MARK)
        if following and following[0].role == "tool" and self.own_syntax:  # a result must follow a call
            turn = Message("assistant", calls=(ToolCall(following[0].name or "tool", json.dumps({"text": _MARK})),))
        protected = [self._protected(message) for message in following]
        after = self._render([_QUESTION, turn, *protected], ()).partition(_MARK)[2]
        ids = self._tokenizer.encode(after[max(after.find(self._turn_end), 0) :])
        was_sampled = self._turn_end and ids[:1] == [last_token]
        return tuple(ids[1:] if was_sampled else ids)

    def read(self, text: str, tools: Tools) -> Turn:
        """The turn's words and its calls. One that the model only thinks about is not made."""
        if not tools:
            return Turn(text)
        thought, end, spoken = text.rpartition(thoughts.END)
        spoken, start, unfinished = spoken.partition(thoughts.START)
        turn = (self.own_syntax or calls.tagged_json)(spoken, _schemas(tools))
        return turn._replace(content=thought + end + turn.content + start + unfinished)

    def spell(self, turn: Message) -> str:
        """What the model would write for this turn of its own, after a prompt or a joint."""
        thought, spoken = self.thought_frame.split(turn.content)
        turn = replace(turn, content=spoken)
        if turn.calls and self.own_syntax:
            return thought + self._as_template_spells(turn).removeprefix(self.thought_frame.without_thought)
        return thought + _with_calls_as_text(turn).content

    @functools.cached_property
    def _turn_end(self) -> str:
        """The marker that closes a turn, or "" if there is none."""
        token = self._tokenizer.turn_end_id() if self._template else None
        return "" if token is None else self._tokenizer.decode([token], keep_markers=True)

    def _as_template_spells(self, turn: Message) -> str:
        whole = self._apply_template([_QUESTION, turn], then_model=False)
        start = self._apply_template([_QUESTION])
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(whole, start, strict=False)))
        body = whole[shared:]
        return body.rpartition(self._turn_end)[0] if self._turn_end else body

    def _protected(self, message: Message) -> Message:
        """The message, with its text kept from becoming markers. Protected, a thought could not be dropped later."""
        content = message.content
        if message.role == "assistant" and thoughts.END in self._template and thoughts.END in content:
            content = content.rpartition(thoughts.END)[2].lstrip("\n")
        protect = self._tokenizer.protect
        arguments = [json.dumps(json.loads(call.arguments), ensure_ascii=False) for call in message.calls]
        made = tuple(ToolCall(call.name, protect(text)) for call, text in zip(message.calls, arguments, strict=True))
        if message.role != "system":  # the config's may use markers on purpose
            content = protect(content, every_added_token=True)
        return replace(message, content=content, calls=made, name=protect(message.name))

    def _render(self, messages: Sequence[Message], tools: Tools) -> str:
        uses_tools = tools or any(message.calls or message.role == "tool" for message in messages)
        if uses_tools and not self.own_syntax:
            return self._render(_in_default_format(messages, tools), ())
        if self._template:
            return self._apply_template(messages, tools)
        return "".join(f"{message.content}\n\n" for message in messages if message.content)

    def _apply_template(self, messages: Sequence[Message], tools: Tools = (), then_model: bool = True) -> str:
        return self._apply_to_dicts([message.as_dict() for message in messages], tools, then_model)

    def _apply_to_dicts(self, messages: list[dict[str, Any]], tools: Tools, then_model: bool) -> str:
        inner = self._tokenizer.inner
        schemas = _schemas(tools) or None
        try:
            return inner.apply_chat_template(
                messages,
                tools=schemas,
                chat_template=_with_fixed_date(inner.get_chat_template(tools=schemas)),
                tokenize=False,
                add_generation_prompt=then_model,
                enable_thinking=self._thinking,
                date_string="26 Jul 2024",
            )
        except (jinja2.TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages[:6])
            raise HintRLError(
                f"The model's chat template refused a prompt with the roles {roles} ({first_line(error)}). "
                "Empty prompt.system, or set prompt.chat_template=False."
            ) from error


@functools.cache
def _with_fixed_date(template: str) -> str:
    """transformers takes no function in place of its `strftime_now`, so each call becomes its result."""
    calls = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(calls, lambda call: json.dumps(_TEMPLATE_DATE.strftime(call[2])), template)


@functools.lru_cache(maxsize=64)
def _schemas(tools: Tools) -> calls.Schemas:
    return [json.loads(tool) for tool in tools]


def _in_default_format(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """The same chat in plain text: tools in the system message, calls in their turn, and results as the user's."""
    plain = []
    for is_result, run in itertools.groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            results = [RESULT.format(result=message.content) for message in run]
            plain.append(Message("user", "\n".join(results)))
        else:
            plain += map(_with_calls_as_text, run)
    if not tools:
        return plain
    listed = [json.dumps(schema.get("function", schema), ensure_ascii=False) for schema in _schemas(tools)]
    system = TOOLS_PREAMBLE.format(tools="\n".join(listed))
    if plain[0].role == "system":
        system = f"{plain.pop(0).content}\n\n{system}"
    return [Message("system", system), *plain]


def _with_calls_as_text(message: Message) -> Message:
    parts = [message.content, *map(calls.as_tagged_json, message.calls)]
    return Message(message.role, "\n".join(filter(None, parts)))
