"""What a method can ask for, and what it is told. It never sees a device, padding or a host."""

import random
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeVar

from hintrl.errors import HintRLError
from hintrl.records import Group, Problem, Prompt
from hintrl.tally import Tally


@dataclass(frozen=True)
class Sample:
    """Answered with a graded `Group` of `count` rollouts (by default, `rollout.group_size`)."""

    prompt: Prompt
    count: int | None = None


@dataclass(frozen=True)
class Grade:
    """Answered with a `Rollout` that holds `text`, graded as if the model had written it and stopped."""

    prompt: Prompt
    text: str


@dataclass(frozen=True)
class Ask:
    """Answered with the current policy's reply to `message`, as text. It is never trained on."""

    message: str
    temperature: float = 0.0
    max_tokens: int = 512


Request = Sample | Grade | Ask
Steps = Generator[Request | Sequence[Request], Any, Sequence[Group]]


@dataclass
class Context:
    step: int  # from 1
    total_steps: int
    group_size: int
    max_new_tokens: int
    options: SimpleNamespace  # those that the method declares, as the config sets them
    rng: random.Random  # seeded for this step and problem
    memory: dict[str, Any]  # this problem's own, checkpointed as JSON
    problems: Sequence[Problem] = field(repr=False)  # the training set
    tally: Tally = field(default_factory=Tally, repr=False)

    def log(self, name: str, value: float) -> None:
        """The mean over the step's calls appears in `metrics.jsonl` as `method/NAME`."""
        self.tally.average(f"method/{name}", value)


Method = Callable[[Problem, Context], Steps]
M = TypeVar("M", bound=Method)

NEEDS = ("hints", "solution", "levels", "tiers", "teacher")
Needs = Sequence[str] | Callable[[SimpleNamespace], Sequence[str]]


@dataclass(frozen=True)
class Declaration:
    needs: Needs = ()
    options: Mapping[str, Any] = field(default_factory=dict)


def method(*, needs: Needs = (), **options: Any) -> Callable[[M], M]:
    """Declares what must be there at the start (out of NEEDS, or a function from the options to those), and options.

    Each option becomes `--config.method.NAME`, and reaches the method as `context.options.NAME`.
    """
    if not callable(needs) and (isinstance(needs, str) or set(needs) - set(NEEDS)):
        raise HintRLError(f"Write @method(needs=[...], option=default), with needs out of {', '.join(NEEDS)}.")

    def declare(function: M) -> M:
        function.declaration = Declaration(needs, options)  # type: ignore[attr-defined]
        return function

    return declare


def declaration_of(function: Method) -> Declaration:
    return getattr(function, "declaration", Declaration())


def needs_of(function: Method, options: Mapping[str, Any]) -> Sequence[str]:
    needs = declaration_of(function).needs
    return needs(SimpleNamespace(**options)) if callable(needs) else needs
