"""The start of a branch: the ids of an earlier response up to a cut, which the model goes on from."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import NamedTuple

from hintrl.errors import HintRLError
from hintrl.messages import Episode, Message


class Forced(NamedTuple):
    """The ids of the text that a prompt puts inside a response. A rollout keeps them, so none is encoded again."""

    hint: tuple[int, ...] = ()  # that at a cut. Between turns, these replace the joint
    prefix: tuple[int, ...] = ()


@dataclass(frozen=True)
class Start:
    """A response so far. It is empty unless its prompt is a branch."""

    tokens: tuple[int, ...] = ()
    loss_mask: tuple[bool, ...] = ()
    episode: Episode | None = None  # the turns that are over
    turn_begins: int = 0  # the place in `tokens` of the turn that is under way
    hint: str | None = None  # at the cut
    is_supplied: bool = False  # the policy did not write it, so it may give the answer away
    is_forced: bool = True  # False for the earlier turns of a rollout's own turn, which are no help

    @property
    def turns(self) -> int:
        """How many turns are over."""
        return self.episode.turns if self.episode else 0

    @property
    def open_turn(self) -> tuple[int, ...]:
        """The ids of the turn that is under way."""
        return self.tokens[self.turn_begins :]

    @property
    def last_results(self) -> tuple[Message, ...]:
        """What the model has just read, if the cut is between turns."""
        return self.episode.by_turn()[-1][1] if self.episode and self.turns and not self.open_turn else ()

    @property
    def before_hint(self) -> tuple[int, ...]:
        """The ids that stay before a hint at the cut. Between turns, the hint brings a joint of its own."""
        if self.hint and self.episode and self.last_results:
            return self.tokens[: self.episode.spans[-1].stop]
        return self.tokens

    def cut(self, tokens: int) -> Start:
        """The first so many tokens. A cut inside a tool's result moves to the start of the next turn."""
        turn_begins = 0
        episode = None
        if self.episode:
            turns = sum(span.stop <= tokens for span in self.episode.spans)
            turn_begins = self.episode.spans[turns].start
            tokens = max(tokens, turn_begins)
            episode = self.episode.before(turns)
        return Start(self.tokens[:tokens], self.loss_mask[:tokens], episode, turn_begins, None, self.is_supplied)

    def span_of(self, turn: int) -> range:
        """Where a turn's ids lie. A single response is one turn."""
        spans = self.episode.spans if self.episode else (range(len(self.tokens)),)
        held = [span for span in spans if span.start < len(self.tokens)]
        if not 0 <= operator.index(turn) < len(held):
            raise HintRLError(f"The rollout has {len(held)} turn(s), which are counted from 0. It has no turn {turn}.")
        return held[turn]

    def followed_by(self, later: Episode, forced: Forced) -> Episode:
        """The whole episode. `later` is its rest, whose spans count from the first token after all that is forced."""
        earlier = self.episode or Episode()
        offset = len(self.tokens) + len(forced.prefix)
        spans = [range(span.start + offset, span.stop + offset) for span in later.spans]
        if spans:
            spans[0] = range(self.turn_begins, spans[0].stop)
        return replace(
            later,
            messages=earlier.messages + later.messages,
            call_outcomes=earlier.call_outcomes + later.call_outcomes,
            spans=(*earlier.spans, *spans),
        )

    def with_forced(self, forced: Forced) -> Start:
        """These ids with any hint's, which take no loss, and then the prefix's."""
        kept = len(self.before_hint)
        hint = forced.hint if self.hint else ()
        tokens = (*self.before_hint, *hint, *forced.prefix)
        loss_mask = (*self.loss_mask[:kept], *[False] * len(hint), *[True] * len(forced.prefix))
        return replace(self, tokens=tokens, loss_mask=loss_mask, hint=None)
