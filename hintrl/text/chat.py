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
# The parts of the stand-in chats.
_QUESTION = Message("user", "?")
_TOOL_NAME = "echo0"
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}}
_TOOL = {"type": "function", "function": {"name": _TOOL_NAME, "description": "Echoes.", "parameters": _PARAMETERS}}
_CALL = Message("assistant", calls=(ToolCall(_TOOL_NAME, json.dumps({"text": "a"})),))


class TemplateRefusal(HintRLError):
    """The chat template does not take some messages."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause[0].upper()}{cause[1:]}. Empty prompt.system, or set prompt.chat_template=False.")
        self.cause = cause


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, use_template: bool, thinking: bool) -> None:
        self._tokenizer = tokenizer
        self._template = str(tokenizer.inner.chat_template or "") if use_template else ""
        self._thinking = thinking
        self._gives_thought = functools.cache(self._probe_for_thought)

    @functools.cached_property
    def own_syntax(self) -> Syntax | None:
        """The way of spelling calls that the template asks for.

        It is None unless the template shows tools and results, and we can read its calls.
        """
        if not self._template:
            return None
        try:
            with_tools = self._apply_template([_QUESTION], (json.dumps(_TOOL),))
            with_result = self._apply_template([_QUESTION, _CALL, Message("tool", _MARK, name=_TOOL_NAME)])
            spelt = self._as_template_spells(_CALL)
        except TemplateRefusal:  # it knows no such roles
            return None
        if _TOOL_NAME not in with_tools or _MARK not in with_result:
            return None
        if not self._spells_calls:  # SmolLM3's asks for calls in tags, and takes them as a part of the reply's text
            return calls.tagged_json if calls.OPEN in with_tools else None
        readers = (syntax for syntax in calls.SYNTAXES if tuple(syntax(spelt, [_TOOL]).attempts) == _CALL.calls)
        return next(readers, None)

    @functools.cached_property
    def thought_frame(self) -> ThoughtFrame:
        if thoughts.START not in self._template:
            return ThoughtFrame()
        return ThoughtFrame.of(
            prompt=self._apply_template([_QUESTION]),
            followed_by=lambda turn: self._apply_to_dicts([_QUESTION.as_dict(), turn], (), then_model=False),
        )

    def prompt(self, messages: Sequence[Message], tools: Tools = (), is_thoughtless: bool = False) -> Tokens:
        """The ids up to where the model starts to write. The last message is taken to be protected already.

        `is_thoughtless` is for a supplied reply that has no block of thought, as `thoughtless` says.
        """
        earlier = [self._protected(message) for message in messages[:-1]]
        text = self._render([*earlier, messages[-1]], tools)
        start_ids = () if self._template else self._tokenizer.start_ids
        return (*start_ids, *self._tokenizer.encode(self._before_reply(text, is_thoughtless)))

    def joint(self, last_token: int, following: Sequence[Message], is_thoughtless: bool = False) -> Tokens:
        """The ids between a turn that ended in `last_token` and the model's next. They hold the `following`."""
        turn = Message("assistant", _MARK)
        if following and following[0].role == "tool" and self.own_syntax:  # a result must follow a call
            turn = Message("assistant", calls=(ToolCall(_TOOL_NAME, json.dumps({"text": _MARK})),))
        protected = [self._protected(message, trusts_system=False) for message in following]
        after = self._before_reply(self._render([_QUESTION, turn, *protected], ()), is_thoughtless).partition(_MARK)[2]
        ids = self._tokenizer.encode(after[max(after.find(self._turn_end), 0) :])
        was_sampled = self._turn_end and ids[:1] == [last_token]
        return tuple(ids[1:] if was_sampled else ids)

    def thoughtless(self, replies: Sequence[Message]) -> list[bool]:
        """For each turn of a chat's rest, whether the template gives it no block of thought.

        Qwen3's drops the thoughts before the user's last turn, and gives only the last reply an empty one.
        """
        if thoughts.START not in self._template:
            return [False] * len(replies)
        found = []
        for at, turn in enumerate(replies):
            later = {message.role for message in replies[at + 1 :]}
            next_role = "user" if "user" in later else "tool"
            has_thought = thoughts.END in turn.content and not self.thought_frame.prompt_closes
            is_earlier = turn.role == "assistant" and bool(later & {"user", "tool"})
            found.append(is_earlier and not self._gives_thought(next_role, has_thought))
        return found

    def check(self, messages: Sequence[Message], tools: Tools) -> None:
        """Raises TemplateRefusal unless the template takes this whole chat."""
        self._render(messages, tools)

    def read(self, text: str, tools: Tools) -> Turn:
        """The turn's words and its calls. One that the model only thinks about is not made."""
        if not tools:
            return Turn(text)
        opening = thoughts.START if self.thought_frame.prompt_opens else ""
        turn = (self.own_syntax or calls.tagged_json)(opening + text, _schemas(tools))
        return turn._replace(content=turn.content.removeprefix(opening))

    def spell(self, turn: Message, is_thoughtless: bool = False) -> str:
        """What the model would write for this turn of its own, after a prompt or a joint."""
        thought, spoken = self.thought_frame.split(turn.content)
        if is_thoughtless:
            thought = ""
        turn = replace(turn, content=spoken, is_masked=False)
        if turn.calls and self.own_syntax and self._spells_calls:
            return thought + self._as_template_spells(turn).removeprefix(self.thought_frame.without_thought)
        return thought + _with_calls_as_text(turn).content

    @functools.cached_property
    def _spells_calls(self) -> bool:
        return _TOOL_NAME in self._as_template_spells(_CALL)

    def _probe_for_thought(self, next_role: str, has_thought: bool) -> bool:
        """Whether the template gives a block of thought to a reply that a turn of that role follows."""
        thought = f"{thoughts.START}.{thoughts.END}" if has_thought else ""
        reply = Message("assistant", thought + _MARK, _CALL.calls if next_role == "tool" else ())
        chat = self._render([_QUESTION, reply, Message(next_role, "?")], (), then_model=False)
        question_alone = self._render([_QUESTION], (), then_model=False)
        return chat.partition(_MARK)[0].count(thoughts.END) > question_alone.count(thoughts.END)

    def _before_reply(self, text: str, is_thoughtless: bool) -> str:
        """The text up to a reply, without the start of a thought if that reply has none."""
        frame = self.thought_frame
        has_opening = frame.prompt_opens or frame.prompt_closes
        return text.rpartition(thoughts.START)[0] if is_thoughtless and has_opening else text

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

    def _protected(self, message: Message, trusts_system: bool = True) -> Message:
        """The message, with its text kept from becoming markers. The config's system message may use them."""
        protect = self._tokenizer.protect
        content = message.content
        if message.role == "assistant":
            content = self._tokenizer.protect_reply(content)
        elif message.role != "system" or not trusts_system:
            content = protect(content, every_added_token=True)
        arguments = [json.dumps(json.loads(call.arguments), ensure_ascii=False) for call in message.calls]
        made = tuple(ToolCall(call.name, protect(text)) for call, text in zip(message.calls, arguments, strict=True))
        return replace(message, content=content, calls=made, name=protect(message.name))

    def _render(self, messages: Sequence[Message], tools: Tools, then_model: bool = True) -> str:
        uses_tools = tools or any(message.calls or message.role == "tool" for message in messages)
        if uses_tools and not self.own_syntax:
            return self._render(_in_default_format(messages, tools), (), then_model)
        if uses_tools and not self._spells_calls:
            messages = [_with_calls_as_text(message) if message.calls else message for message in messages]
        if self._template:
            return self._apply_template(messages, tools, then_model)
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
            cause = f"the model's chat template refused a chat with the roles {roles} ({first_line(error)})"
            raise TemplateRefusal(cause) from error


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
            continue
        first, *rest = map(_with_calls_as_text, run)
        if plain and first.role == "user":  # it joins the results, since some templates refuse two such turns in a row
            first = Message("user", f"{plain.pop().content}\n\n{first.content}")
        plain += [first, *rest]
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
