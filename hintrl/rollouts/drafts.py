"""A rollout before its verdict. It grows by appending ids, and none that it holds is ever changed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from statistics import fmean
from typing import Any, Self

import numpy as np

from hintrl.records import Ending, Prompt, Rollout, Verdict
from hintrl.sampling.jobs import Completion


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    weight_steps: list[int] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    ended_by: Ending = Ending.LENGTH
    stop_string: str = ""
    routes: np.ndarray | None = None

    @classmethod
    def of(cls, completion: Completion, stop_string: str = "") -> Self:
        """A single response."""
        draft = cls()
        draft.add_sampled(completion, stop_string)
        return draft

    def add_sampled(self, completion: Completion, stop_string: str = "") -> None:
        """Appends what the model sampled. `stop_string` is the one that ended it, if any did."""
        self.tokens += completion.tokens
        self.log_probs += completion.log_probs
        self.weight_steps += completion.weight_steps
        self.loss_mask += [True] * len(completion.tokens)
        self.entropies += completion.entropies
        self.routes = completion.routes  # a turn's cover all that came before it
        self.stop_string = stop_string
        if completion.ends_in_stop_string:
            self.ended_by = Ending.STOP_STRING
        elif completion.ends_in_stop_id:
            self.ended_by = Ending.STOP_TOKEN
        else:
            self.ended_by = Ending.LENGTH

    def add_context(self, tokens: Sequence[int]) -> None:
        """Tokens that the model only reads."""
        self.tokens += tokens
        self.log_probs += [0.0] * len(tokens)
        self.weight_steps += self.weight_steps[-1:] * len(tokens)
        self.loss_mask += [False] * len(tokens)
        self.entropies += [0.0] * len(tokens)

    def rollout(self, prompt: Prompt, text: str, verdict: Verdict, **known: Any) -> Rollout:
        """The graded rollout. `known` are further fields of it."""
        sampled_entropies = list(compress(self.entropies, self.loss_mask))
        return Rollout(
            sampled_under=prompt,
            trained_under=prompt,
            text=text,
            tokens=tuple(self.tokens),
            log_probs=tuple(self.log_probs),
            verdict=verdict,
            reward=verdict.reward,
            entropy=fmean(sampled_entropies) if sampled_entropies else 0.0,
            entropies=tuple(self.entropies),
            weight_steps=tuple(self.weight_steps),
            loss_mask=() if all(self.loss_mask) else tuple(self.loss_mask),
            routes=self.routes,
            ended_by=self.ended_by,
            stop_string=self.stop_string if self.ended_by is Ending.STOP_STRING else "",
            **known,
        )
