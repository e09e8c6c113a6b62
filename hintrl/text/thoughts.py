"""Fits supplied text to a model that thinks: its reply holds one block of thought, which the prompt may have begun."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

START = "<think>"
END = "</think>"
_LEADING_START = re.compile(rf"\A\s*{START}\s*")
_THOUGHT = "hintrl0thought"
_SPOKEN = "hintrl0spoken"


@dataclass(frozen=True)
class ThoughtFrame:
    """What a model writes around its thought, after the prompt. The defaults are for one that does not think."""

    prompt_opens: bool = False  # the prompt ends inside a block, as Qwen3.5's and DeepSeek-R1's do
    prompt_closes: bool = False  # it ends after an empty block, as Qwen3's does when thinking is off
    around: tuple[str, str] | None = None  # before a thought and after it. None leaves a text's own tags as they are
    without_thought: str = ""  # before a reply that has none

    @classmethod
    def of(cls, prompt: str, followed_by: Callable[[dict[str, Any]], str]) -> Self:
        """The frame of a template that gives this `prompt`, and this chat when an assistant's turn follows it."""
        if prompt.rstrip().endswith(END):
            return cls(prompt_closes=True)

        def reply(**fields: str) -> str:
            chat = followed_by({"role": "assistant", "content": _SPOKEN, **fields})
            return chat[len(prompt) :].partition(_SPOKEN)[0] if chat.startswith(prompt) else ""

        prompt_opens = prompt.rstrip().endswith(START)
        before, thought, after = reply(reasoning_content=_THOUGHT).partition(_THOUGHT)
        if thought and END in after:
            plain = reply()
            without_thought = plain if END in plain else after * prompt_opens
            return cls(prompt_opens, around=(before, after), without_thought=without_thought)
        if prompt_opens:  # DeepSeek-R1's template drops every thought, so it cannot show how one ends
            return cls(prompt_opens, around=("", f"\n{END}\n\n"), without_thought=f"\n{END}\n\n")
        return cls()

    def split(self, text: str) -> tuple[str, str]:
        """A whole reply in two parts: its block of thought as the model would write it, and what it then says."""
        thought, end, spoken = text.rpartition(END)
        if not end:
            never_ends = _LEADING_START.match(text)
            return ("", self.beginning(text)) if never_ends else (self.without_thought, text)
        if self.prompt_closes:
            return "", spoken.lstrip()
        if not self.around:
            return "", text
        before, after = self.around
        return before + _LEADING_START.sub("", thought).strip() + after, spoken.lstrip()

    def never_closed_in(self, reply: str) -> bool:
        """Whether the prompt opened a thought, and this reply to it is all thought."""
        return self.prompt_opens and END not in reply

    def beginning(self, text: str) -> str:
        """The first part of a reply, without a tag that the prompt has already."""
        return _LEADING_START.sub("", text) if self.prompt_opens or self.prompt_closes else text
