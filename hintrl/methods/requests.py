"""What a method can ask for, and what it is told. It never sees a device, padding or a host."""

import math
import operator
import random
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeVar

from hintrl.errors import HintRLError
from hintrl.messages import Message
from hintrl.records import Group, Problem, Prompt, Rollout
from hintrl.support.run_state import RunState
from hintrl.support.tally import Tally

MOST_CHOICES = 8  # of an `Ask`: the sampler keeps room for so many beside each row


@dataclass(frozen=True)
class Sample:
    """Answered with a graded `Group` of `count` rollouts (by default, `rollout.group_size`).

    A hint that is too long, or a leak that is dropped, is not shown. The reply is then the problem's earlier
    group without it, if there is one. `label` names the hint in the transcript and in `hints/rescue_rate/LABEL`.
    Unset, `stop_strings` and `max_new_tokens` are those of the config's `rollout` section.

    Where the task has tools or an environment, each rollout is a whole episode.
    """

    prompt: Prompt
    count: int | None = None
    label: str = ""
    stop_strings: Sequence[str] | None = None
    max_new_tokens: int | None = None

    def __post_init__(self) -> None:
        _check_type("Sample", self.prompt, Prompt)
        if self.stop_strings is not None and not _are_strings(self.stop_strings):
            raise HintRLError("Sample's stop_strings are a list of strings, none empty.")
        if self.max_new_tokens is not None and operator.index(self.max_new_tokens) < 1:
            raise HintRLError(f"Sample's max_new_tokens must be at least 1. It is {self.max_new_tokens}.")
        if self.count is not None and operator.index(self.count) < 1:
            raise HintRLError(f"A method asked for {self.count} rollouts. Sample needs a count of at least 1.")


@dataclass(frozen=True)
class Grade:
    """Answered with a `Rollout` that holds `text`, graded as if the model had written it and stopped.

    `text` may be the turns of a chat, as a problem's `replies` are. Only the assistant's then take a loss.
    """

    prompt: Prompt
    text: str | tuple[Message, ...]

    def __post_init__(self) -> None:
        _check_type("Grade", self.prompt, Prompt)
        is_chat = isinstance(self.text, tuple) and self.text and all(isinstance(x, Message) for x in self.text)
        if not is_chat:
            _check_type("Grade", self.text, str)


@dataclass(frozen=True)
class Ask:
    """Answered with the teacher's reply to `message`, or with "" if the call failed. It is never trained on.

    With `policy`, or when the run has no teacher, the current policy replies. Unset, `temperature` and
    `max_tokens` are those of the config's `teacher` section. `label` names the call in the transcript.

    A model on our sampler is held to a shape: a JSON object with text under each of `keys`, or a reply that starts with
    one of `choices`. Other teachers have only the message to go by, so it should ask for that shape too.
    With `shorten`, a reply that reaches its limit ends at its last whole sentence, and does not fail.
    """

    message: str
    temperature: float | None = None
    max_tokens: int | None = None
    policy: bool = False
    label: str = ""
    keys: Sequence[str] = ()
    choices: Sequence[str] = ()
    shorten: bool = False

    def __post_init__(self) -> None:
        _check_type("Ask", self.message, str)
        if not (_are_strings(self.keys) and _are_strings(self.choices)):
            raise HintRLError("Ask's keys and choices are lists of strings, none empty.")
        if (self.keys and self.choices) or len(self.choices) > MOST_CHOICES:
            raise HintRLError(f"Ask takes keys, or up to {MOST_CHOICES} choices, and not both.")


@dataclass(frozen=True)
class Write:
    """Answered with a `Group` of the policy's replies to `message`, such as hints. Unlike an `Ask`, it can be trained.

    No grader sees them. Give each its reward with `with_reward`, and return the group. The replies are trained under
    `message`, at the temperature that they were sampled at, and their metrics are `writer/*`.

    Unset, the three settings are those of the config's `rollout` section. The group is empty if the message passes
    `teacher.max_prompt_tokens` or the model's context. `label` names the call in the transcript.
    """

    message: str
    count: int | None = None
    temperature: float | None = None
    max_new_tokens: int | None = None
    label: str = ""

    def __post_init__(self) -> None:
        _check_type("Write", self.message, str)
        for name in ("count", "max_new_tokens"):
            value = getattr(self, name)
            if value is not None and operator.index(value) < 1:
                raise HintRLError(f"Write's {name} must be at least 1. It is {value}.")
        if self.temperature is not None and not 0 < self.temperature < math.inf:
            raise HintRLError(f"Write's temperature must be finite and above 0. It is {self.temperature}.")


@dataclass(frozen=True)
class Score:
    """Answered with the log-prob of each of the rollout's tokens under `prompt`, as a tuple.

    The weights are those that are sampling, and the temperature is the one that the rollout is trained at. A step's
    rollouts are scored together once its decoding is idle, so ask last, and for all of a problem's in one list.
    """

    prompt: Prompt
    rollout: Rollout

    def __post_init__(self) -> None:
        _check_type("Score", self.prompt, Prompt)
        _check_type("Score", self.rollout, Rollout)


@dataclass(frozen=True)
class FindLeak:
    """Answered with the reason why `hint` gives this problem away, or with "" if it does not."""

    hint: str

    def __post_init__(self) -> None:
        _check_type("FindLeak", self.hint, str)


def _are_strings(given: Sequence[str]) -> bool:
    return not isinstance(given, str) and all(isinstance(text, str) and text for text in given)


def _check_type(request: str, value: object, kind: type) -> None:
    """Validate now, so that the traceback shows the caller."""
    if not isinstance(value, kind):
        raise HintRLError(f"{request} takes a {kind.__name__}, not {type(value).__name__}.")


Request = Sample | Grade | Ask | Write | Score | FindLeak
T = TypeVar("T")
Asking = Generator[Request | Sequence[Request], Any, T]  # a part of a method, used with `yield from`
Steps = Asking[Sequence[Group]]


@dataclass
class Context:
    step: int = 1  # from 1
    total_steps: int = 1  # `steps`, or fewer if a budget of tokens or hours will end the run first, at its pace so far
    group_size: int = 1
    max_new_tokens: int = 1
    options: SimpleNamespace = field(default_factory=SimpleNamespace)  # those that the method declares
    rng: random.Random = field(default_factory=lambda: random.Random(0))  # seeded for this step and problem
    memory: dict[str, Any] = field(default_factory=dict)  # this problem's own, checkpointed as JSON
    problems: Sequence[Problem] = field(default=(), repr=False)  # the training set, or of a generated one a sample
    fits: Callable[[Prompt], bool] = field(default=lambda prompt: True, repr=False)  # its hint and prefix have room
    message_chars: int = 16_000  # about how long an `Ask` may be
    tally: Tally = field(default_factory=Tally, repr=False)
    drops_leaks: bool = False  # leaks.drop
    run_state: RunState = field(default_factory=RunState, repr=False)  # shared by all problems, and checkpointed

    def log(self, name: str, value: float) -> None:
        """The mean over the step's calls appears in `metrics.jsonl` as `method/NAME`."""
        self.tally.average(f"method/{name}", value)


Method = Callable[[Problem, Context], Steps]


def refusal(prompt: Prompt, leak: str, context: Context) -> str:
    """The metric that counts why a prompt's help may not be shown, or "" if it may. `leak` is the leak check's word."""
    if leak and context.drops_leaks:
        return "hints/dropped"
    return "" if context.fits(prompt) else "hints/too_long"


def admitted(prompt: Prompt, context: Context) -> Asking[bool]:
    """Whether a prompt's help passes the checks that `Sample` makes of it. It is counted as there."""
    leak = yield FindLeak(prompt.help)
    refused = refusal(prompt, leak, context)
    if refused:
        context.tally.add(refused)
    return not refused
