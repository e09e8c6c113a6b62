"""What a sampler is asked for, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hintrl.sampling.stops import StopStrings


class Bookmark(NamedTuple):
    """Where a turn of an episode left off."""

    shard: int  # that has its pages, until they are needed
    job: int  # its place in the queue
    tokens: int  # of its text so far
    routes: np.ndarray | None = None  # of that text, which a later turn replays if it has to prefill any of it
    weight_step: int = 0  # of the weights that chose those


@dataclass(frozen=True, eq=False)
class Job:
    """`count` continuations of one prompt."""

    prompt: Sequence[int]
    count: int
    max_new_tokens: int | Sequence[int]  # for all its rows, or for each
    temperature: float
    seed: int
    bare_prompt: Sequence[int] = ()  # what the hint is spliced into
    step: int = 0  # of training, which waits for it. Earlier steps go first
    stop_strings: StopStrings | None = None  # in place of the sampler's
    choices: Sequence[int] = ()  # if there are any, each token is the likeliest of these
    is_turn: bool = False  # a later job will go on from its text, so its pages are kept as a prompt's are
    after: Bookmark | None = None  # of the turn that it goes on from

    @property
    def bare(self) -> tuple[int, ...]:
        """The prompt without its hint."""
        return tuple(self.bare_prompt or self.prompt)

    @property
    def limits(self) -> list[int]:
        return np.broadcast_to(self.max_new_tokens, self.count).tolist()


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # the stop token included
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    weight_steps: list[int] = field(default_factory=list)  # how many steps the weights that sampled each token had had
    ends_in_stop_id: bool = False
    ends_in_stop_string: bool = False
    bookmark: Bookmark | None = None  # of a turn
    routes: np.ndarray | None = field(default=None, compare=False)  # of the prompt's tokens and its own, but the last

    @property
    def written(self) -> list[int]:
        """Its tokens without a stop token."""
        return self.tokens[:-1] if self.ends_in_stop_id else self.tokens

    @property
    def finished(self) -> bool:
        """Whether it ended without being cut off."""
        return self.ends_in_stop_id or self.ends_in_stop_string
