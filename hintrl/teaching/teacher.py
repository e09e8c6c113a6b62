"""What is asked of a teacher, and what comes back."""

from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Protocol

from hintrl.text.answers import after_thinking

POLICY = "policy"


@dataclass(frozen=True)
class TeacherSettings:
    """The config's `teacher` section describes each field."""

    url: str = ""
    model: str = ""
    api_key_env: str = "OPENAI_API_KEY"
    extra_body: str = ""
    temperature: float = 0.7
    max_tokens: int = 1024
    max_prompt_tokens: int = 8192
    concurrency: int = 16
    deadline_seconds: float = 180.0
    retries: int = 3


@dataclass(frozen=True)
class Query:
    message: str
    temperature: float
    max_tokens: int
    seed: int  # differs for each step, problem and request


@dataclass(frozen=True)
class Reply:
    text: str = ""
    failure: str = ""  # why the text cannot be used
    unreachable: bool = False  # nothing was paid for, so this is not kept
    prompt_tokens: int = 0
    reply_tokens: int = 0
    retries: int = 0
    seconds: float = 0.0

    def cleaned(self) -> "Reply":
        """Without its thinking. What is then empty is a failure."""
        if self.failure:
            return self
        text = after_thinking(self.text).strip()
        if "<think>" in text:
            return replace(self, failure="its thinking never ends")
        return replace(self, text=text, failure="" if text else "the reply is empty")


class CalledTeacher(Protocol):
    """A teacher that works outside our sampler. A failure is a `Reply`, never an exception."""

    def submit(self, query: Query) -> Future[Reply]: ...

    def close(self) -> None: ...
