"""The turns of a chat, and what is kept of an episode."""

import enum
import json
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str = ""
    calls: tuple[ToolCall, ...] = ()  # that an assistant makes
    name: str = ""  # of the tool whose result this is
    is_masked: bool = False  # a supervised reply that is only context, and takes no loss

    def as_dict(self) -> dict[str, Any]:
        """The message as transformers and TRL write it."""
        written: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.role == "tool":
            written["name"] = self.name
        if self.calls:
            functions = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in self.calls]
            written["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        if self.is_masked:
            written["weight"] = 0
        return written

    @classmethod
    def from_dict(cls, written: Mapping[str, Any]) -> Self:
        """The inverse of `as_dict`."""
        functions = [call["function"] for call in written.get("tool_calls", ())]
        calls = tuple(ToolCall(function["name"], json.dumps(function["arguments"])) for function in functions)
        return cls(written["role"], written["content"], calls, written.get("name", ""), written.get("weight") == 0)


class CallOutcome(enum.StrEnum):
    ANSWERED = "answered"
    FAILED = "failed"  # the tool raised an error
    MALFORMED = "malformed"  # it could not be read, or names no tool, or has the wrong arguments
    TIMED_OUT = "timed_out"


@dataclass(frozen=True)
class Episode:
    """A rollout of a task with tools or an environment, as a chat."""

    opening: str = ""  # what the environment added to the question
    messages: tuple[Message, ...] = ()  # after the prompt: the model's turns, and what it read between them
    call_outcomes: tuple[CallOutcome, ...] = ()
    # Only a branch needs these two, so they are not stored.
    seed: int | None = field(default=None, compare=False)  # of its environment; None for a supplied chat
    spans: tuple[range, ...] = field(default=(), compare=False, repr=False)  # of each turn, in the whole response's ids

    @property
    def turns(self) -> int:
        return sum(message.role == "assistant" for message in self.messages)

    @property
    def last_words(self) -> str:
        """The model's last turn, without its calls. An answer is looked for here, so a tool's result is never one."""
        return self.messages[-1].content if self.messages else ""

    def by_turn(self) -> list[tuple[Message, tuple[Message, ...]]]:
        """Each of the model's turns, with the messages that answered it."""
        places = [place for place, message in enumerate(self.messages) if message.role == "assistant"]
        ends = [*places[1:], len(self.messages)]
        return [(self.messages[at], self.messages[at + 1 : end]) for at, end in zip(places, ends, strict=False)]

    def before(self, turn: int) -> Self:
        """The episode up to the start of a turn, which is counted from 0."""
        messages = tuple(message for said, answers in self.by_turn()[:turn] for message in (said, *answers))
        calls = sum(message.role == "tool" for message in messages)
        return replace(self, messages=messages, call_outcomes=self.call_outcomes[:calls], spans=self.spans[:turn])

    def with_ids_added(self, place: int, count: int) -> Self:
        """The episode once so many ids have been put in before that place."""

        def moved(border: int) -> int:
            return border + count if border > place else border

        return replace(self, spans=tuple(range(moved(span.start), moved(span.stop)) for span in self.spans))

    def as_text(self) -> str:
        """The episode as text for people.

        Each message stands under its role, and is indented, so that none can pass for another.
        """
        lines = []
        for message in self.messages:
            lines.append(f"{message.role} {message.name}:" if message.name else f"{message.role}:")
            if message.content:
                lines.append(textwrap.indent(message.content, "    "))
            lines += [f"calls {call.name} with {call.arguments}" for call in message.calls]
        return "\n".join(lines)

    def as_dict(self) -> dict[str, Any]:
        """The episode as transcripts and evaluations store it."""
        messages = [message.as_dict() for message in self.messages]
        return {"opening": self.opening, "messages": messages, "call_outcomes": list(map(str, self.call_outcomes))}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        messages = tuple(map(Message.from_dict, stored["messages"]))
        return cls(stored["opening"], messages, tuple(map(CallOutcome, stored["call_outcomes"])))
