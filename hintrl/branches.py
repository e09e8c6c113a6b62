"""Cuts in a rollout: the start that a branch goes on from, one turn alone, and a start that is trained."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from hintrl.errors import HintRLError
from hintrl.messages import Episode, Message

if TYPE_CHECKING:
    from hintrl.records import Prompt, Rollout


class Forced(NamedTuple):
    """The ids of the text that a prompt puts inside a response. A rollout keeps them, so none is encoded again."""

    hint: tuple[int, ...] = ()  # that at a cut. Between turns, these replace the joint
    prefix: tuple[int, ...] = ()


class Origin(NamedTuple):
    """The rollout that another was made from, by its tuple of tokens, and the place in it of the other's first."""

    tokens: tuple[int, ...]
    offset: int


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


def start_of(rollout: Rollout, tokens: int | None, turns: int | None) -> Start:
    """The response up to a cut, which keeps so many of the rollout's own tokens, or of its episode's turns."""
    whole = _whole(rollout)
    if turns is not None and tokens is None:
        return whole.cut(whole.span_of(turns).start)
    if tokens is None or turns is not None:
        raise HintRLError("Say where to cut the rollout, with either tokens=N or turns=N.")
    if not 0 <= operator.index(tokens) < len(rollout.tokens):
        raise HintRLError(f"A cut keeps from 0 to {len(rollout.tokens) - 1} of this rollout's tokens, not {tokens}.")
    return whole.cut(len(whole.tokens) - len(rollout.tokens) + tokens)


def turn_of(rollout: Rollout, index: int) -> Rollout:
    """One turn as a rollout, whose prompts are branches at its start. They lack a hint at any earlier cut."""
    whole = _whole(rollout)
    span = whole.span_of(index)
    forced = len(whole.tokens) - len(rollout.tokens)
    if span.stop <= forced:
        raise HintRLError(f"Turn {index} is a part of this branch's start, and was not sampled in it.")
    own = slice(max(span.start - forced, 0), span.stop - forced)
    turn = replace(
        rollout,
        text=rollout.episode.by_turn()[index][0].content if rollout.episode else rollout.text,
        tokens=rollout.tokens[own],
        log_probs=rollout.log_probs and rollout.log_probs[own],
        advantages=rollout.advantages and rollout.advantages[own],
        weight_steps=rollout.weight_steps[own],
        data={name: values[own] for name, values in rollout.data.items()},
        loss_mask=rollout.loss_mask[own],
        entropies=rollout.entropies[own],
        origin=_origin_at(rollout, own.start),
        routes=None if rollout.routes is None else rollout.routes[: own.stop - len(rollout.tokens) or None],
    )
    if not own.start:
        return turn

    start = replace(whole.cut(span.start), is_forced=bool(forced))

    def at_turn(prompt: Prompt) -> Prompt:
        return replace(prompt, prefix="", start=start)

    return replace(
        turn,
        sampled_under=at_turn(rollout.sampled_under),
        trained_under=at_turn(rollout.trained_under),
        guide_prompt=rollout.guide_prompt and at_turn(rollout.guide_prompt),
        log_probs=None if rollout.sampled_under.start.hint else turn.log_probs,  # they came after that hint
        forced=Forced(),
    )


def with_start_trained(rollout: Rollout) -> Rollout:
    """The rollout with its forced start as a part of the response. It is then scored afresh, as supplied text is."""
    prompt = rollout.trained_under
    if not (prompt.prefix or prompt.start.tokens):
        return rollout
    sampled = rollout.sampled_under
    if prompt.prefix != sampled.prefix or (prompt.start.hint and prompt.start != sampled.start):
        raise HintRLError("A start is trained with the prefix that was sampled, and with its own hint or none.")
    if rollout.guide_prompt or rollout.advantages or rollout.data:
        raise HintRLError("Train a start first, and then teach the rollout or give its tokens any numbers.")

    start = prompt.start.with_forced(rollout.forced)
    added_by_hint = len(start.tokens) - len(rollout.forced.prefix) - len(prompt.start.tokens)
    loss_mask = (*start.loss_mask, *_mask_of(rollout))
    return replace(
        rollout,
        trained_under=replace(prompt, prefix="", start=Start()),
        text=rollout.text if prompt.start.tokens else prompt.prefix + rollout.text,
        tokens=(*start.tokens, *rollout.tokens),
        log_probs=None,
        weight_steps=(),
        loss_mask=() if all(loss_mask) else loss_mask,
        episode=rollout.episode and rollout.episode.with_ids_added(len(prompt.start.before_hint), added_by_hint),
        entropies=(),
        routes=None,
        forced=Forced(),
        origin=_origin_at(rollout, -len(start.tokens)),
    )


def _whole(rollout: Rollout) -> Start:
    """The whole response, with its forced start and without any hint."""
    start = replace(rollout.trained_under.start, hint=None).with_forced(rollout.forced)
    return Start(
        tokens=start.tokens + rollout.tokens,
        loss_mask=start.loss_mask + _mask_of(rollout),
        episode=rollout.episode,
        is_supplied=rollout.supplied or start.is_supplied,
    )


def _mask_of(rollout: Rollout) -> tuple[bool, ...]:
    return rollout.loss_mask or (True,) * len(rollout.tokens)


def _origin_at(rollout: Rollout, offset: int) -> Origin:
    origin = rollout.origin or Origin(rollout.tokens, 0)
    return Origin(origin.tokens, origin.offset + offset)
