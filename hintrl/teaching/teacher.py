"""What is asked of a teacher, and what comes back."""

import re
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Protocol

from hintrl.teaching.parsing import from_label, whole_sentences
from hintrl.text.answers import after_thinking

POLICY = "policy"
CUT_OFF = "it was cut off"  # how such a failure starts, in stored replies too
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Query:
    message: str
    temperature: float
    max_tokens: int
    seed: int  # differs for each step, problem and request
    keys: Sequence[str] = ()  # its shape, as in `Ask`
    choices: Sequence[str] = ()


@dataclass(frozen=True)
class Reply:
    text: str = ""
    failure: str = ""  # why the text cannot be used
    unreachable: bool = False  # nothing was paid for, so this is not kept
    prompt_tokens: int = 0
    reply_tokens: int = 0
    retries: int = 0
    seconds: float = 0.0
    shortened: bool = False

    def cleaned(self, choices: Sequence[str] = (), shorten: bool = False) -> "Reply":
        """Without its thinking, and from its choice on. What is then empty is a failure."""
        if _SURROGATE.search(self.text):  # JSON can hold one, and no tokenizer takes it
            return replace(self, text=_SURROGATE.sub("?", self.text), failure="it holds half of a surrogate pair")
        if shorten and self.failure.startswith(CUT_OFF):
            whole = replace(self, failure="").cleaned(choices)
            label = max((x for x in choices if whole.text.startswith(x)), key=len, default="")
            text = "" if whole.failure else whole_sentences(whole.text) or label
            return replace(whole, text=text, shortened=True) if text else self
        if self.failure:
            return self
        text = after_thinking(self.text).strip()
        if self.text.rfind("<think>") > self.text.rfind("</think>"):
            return replace(self, failure="its thinking never ends")
        if text and choices and not (text := from_label(text, choices)):
            return replace(self, failure=f"it chose none of {', '.join(choices)}")
        return replace(self, text=text, failure="" if text else "the reply is empty")


class CalledTeacher(Protocol):
    """A teacher that works outside our sampler. A failure is a `Reply`, never an exception."""

    def submit(self, query: Query) -> Future[Reply]: ...

    def close(self) -> None: ...
