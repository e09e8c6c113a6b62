"""One problem's passage through a method, in one step."""

from __future__ import annotations

import enum
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hintrl.errors import HintRLError
from hintrl.methods.requests import Context, Request, Sample
from hintrl.records import Group, Problem, Rollout
from hintrl.teaching.teacher import Reply


class Fate(enum.StrEnum):
    """What became of a collapsed group."""

    ALL_WRONG = "all_wrong"
    MIXED = "mixed"
    ALL_RIGHT = "all_right"
    TAUGHT = "taught"  # it stayed all wrong, and was distilled from a teacher's prompt


def fate_of(retries: Sequence[Group]) -> Fate:
    """What became of a collapsed group. Of several retries, a mixed one counts first, since that has a gradient."""
    if any(group.mixed for group in retries):
        return Fate.MIXED
    return Fate.ALL_RIGHT if any(group.accuracy for group in retries) else Fate.ALL_WRONG


@dataclass(eq=False)
class Visit:
    problem: Problem
    context: Context
    seed: int  # each request's randomness derives from it and the request's number
    exchanges: list[tuple[Request, Any]] = field(default_factory=list)  # with their replies, in the order asked
    groups: list[Group] = field(default_factory=list)  # those that the method returned
    leaks: dict[tuple[str, str], str] = field(default_factory=dict)  # by each checked hint and its answer, why it leaks
    failures: dict[int, Reply] = field(default_factory=dict)  # by the id() of the Ask
    follows: Visit | None = None  # an earlier visit of its problem, which must end before it starts
    waits_for: Visit | None = None  # another problem's, whose environments it will use

    def memory_as_stored(self) -> dict[str, Any]:
        """A copy that has been through JSON, so that a resumed run sees just what an unbroken one does."""
        try:
            return json.loads(json.dumps(self.context.memory))
        except (TypeError, ValueError) as error:
            raise HintRLError(f"context.memory is checkpointed as JSON, but {error}.") from error

    @property
    def sampled(self) -> list[Group]:
        return [reply for request, reply in self.exchanges if isinstance(request, Sample)]

    @property
    def attempts(self) -> list[Rollout]:
        """The rollouts that the method returned, without the replies to a `Write`."""
        return [rollout for group in self.groups for rollout in group.rollouts if not rollout.is_written]

    @property
    def collapsed(self) -> bool:
        """Its first group was."""
        return bool(self.sampled) and self.sampled[0].collapsed

    @property
    def rescued(self) -> bool:
        """Whether it collapsed, and yet has something correct to train on."""
        return self.collapsed and any(rollout.correct for rollout in self.attempts)

    @property
    def fate(self) -> Fate | None:
        """What became of it, if it collapsed: how its retries came out, or else the groups that the method returned."""
        if not self.collapsed:
            return None
        fate = fate_of(self.sampled[1:] or self.groups)
        is_taught = any(rollout.guide_prompt for rollout in self.attempts)
        return Fate.TAUGHT if fate is Fate.ALL_WRONG and is_taught else fate
