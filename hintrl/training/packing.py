"""Sequence packing: shares responses out among buffers of a fixed size, each prompt once, and lays them out."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hintrl.model.attention.interface import Footprint, PackedKernel, Span
from hintrl.model.attention.plain import PlainPacked
from hintrl.model.recurrence.packed import Order, reading_order
from hintrl.model.routes import RouteShape, Routing
from hintrl.records import Passage
from hintrl.support import buckets

PASSES_IN_VIEW = 2  # a pass is filled from so many passes' worth of the longest waiting passages, and of the shortest
MOST_SIZES = 3
NO_CELL = np.iinfo(np.int32).max
PromptOf = Callable[[Passage], tuple[tuple[int, ...], bytes]]  # with what else its sharers must have in common


@dataclass
class Bin:
    """What one buffer holds. The guide reads a second one, with the same responses after prompts of its own."""

    size: int
    kernel: PackedKernel
    footprint: Footprint = field(default_factory=Footprint)
    used: int = 0
    by_prompt: dict[Hashable, list[Passage]] = field(default_factory=dict)
    guide_used: int = 0
    guide_prompts: set[tuple[int, ...]] = field(default_factory=set)

    def take(self, passage: Passage) -> bool:
        """Adds the passage, if it fits both buffers and the attention kernel. Returns whether it did."""
        used = self.used + len(passage.response)
        if passage.opening not in self.by_prompt:
            used += len(passage.prompt) - 1
        guide_used = self.guide_used + len(passage.response)
        if passage.guide_prompt and passage.guide_prompt not in self.guide_prompts:
            guide_used += len(passage.guide_prompt) - 1
        footprint = self.footprint.with_row(passage.tokens)
        if max(used, guide_used) > self.size or not self.kernel.holds(self.size, footprint):
            return False

        self.by_prompt.setdefault(passage.opening, []).append(passage)
        self.guide_prompts.add(passage.guide_prompt)
        self.used = used
        self.guide_used = guide_used
        self.footprint = footprint
        return True


Pass = list[Bin]  # one for each shard


def passages_of(bins: Pass) -> Iterator[Passage]:
    for shard_bin in bins:
        for passages in shard_bin.by_prompt.values():
            yield from passages


def real_tokens(passages: Sequence[Passage]) -> int:
    """What no packing could avoid: every response, and each prompt once."""
    prompts = {passage.prompt for passage in passages}
    return _response_tokens(passages) + sum(len(prompt) - 1 for prompt in prompts)


@dataclass(frozen=True)
class Packer:
    shards: int
    buffer_tokens: int
    longest: int  # the most tokens that a prompt and a response are expected to have together
    kernel: PackedKernel = field(default_factory=PlainPacked)

    @property
    def sizes(self) -> list[int]:
        """The buffers' sizes, in rising order.

        Each costs a compilation. The smaller ones are for the end of a batch.
        """
        whole = self.buffer_tokens
        shares = [buckets.round_up(buckets.ceil_div(whole, parts), _granule(whole)) for parts in (4, 2)]
        sizes = {whole, *(size for size in shares if size < whole)}
        if self.longest > whole:
            sizes.add(buckets.round_up(self.longest, _granule(self.longest)))
        return sorted(sizes)[-MOST_SIZES:]

    def pack(self, passages: Sequence[Passage]) -> list[Pass]:
        """Passes that hold each passage once. Prompts with long responses go first, and short ones fill the gaps."""
        waiting = _in_packing_order(passages)
        tokens_left = _response_tokens(waiting)
        passes: list[Pass] = []
        while waiting:
            ending = self._ending(list(waiting)) if tokens_left <= self.buffer_tokens * self.shards else []
            if ending:
                return passes + ending
            passes.append(self._next_pass(waiting))
            tokens_left -= _response_tokens(passages_of(passes[-1]))
        return passes

    def _next_pass(self, waiting: deque[Passage]) -> Pass:
        """Takes a pass out of `waiting`. It looks only at the two ends, so that packing takes linear time."""
        in_view = PASSES_IN_VIEW * self.sizes[-1] * self.shards
        from_front = _take(waiting.popleft, waiting, in_view)
        from_back = _take(waiting.pop, waiting, in_view)[::-1]
        candidates = from_front + from_back
        longest = max(passage.tokens for passage in candidates)
        size = self.buffer_tokens if longest <= self.buffer_tokens else buckets.doubled(self.sizes[-1], longest)
        bins = self._empty_bins(size, candidates)
        waiting.extendleft(reversed(_fill(bins, from_front)))
        waiting.extend(_fill(bins, from_back))
        return bins

    def _ending(self, passages: list[Passage]) -> list[Pass]:
        """Passes that hold all the passages in fewer tokens than a whole one has, if there are any."""
        smaller = [size for size in self.sizes if size < self.buffer_tokens]
        one_of_each = smaller[::-1]
        for sizes in [*([size] for size in smaller), one_of_each]:
            saves_tokens = sum(sizes) < self.buffer_tokens
            may_fit = _response_tokens(passages) <= sum(sizes) * self.shards
            if not (saves_tokens and may_fit):
                continue
            left = passages
            passes = []
            for size in sizes:
                passes.append(self._empty_bins(size, left))
                left = _fill(passes[-1], left)
            if not left:
                return passes
        return []

    def _empty_bins(self, size: int, candidates: Sequence[Passage]) -> Pass:
        longest = max((passage.tokens for passage in candidates if passage.tokens <= size), default=0)
        return [Bin(size, self.kernel, Footprint(longest=longest)) for _ in range(self.shards)]


def _in_packing_order(passages: Sequence[Passage]) -> deque[Passage]:
    """The passages of one prompt stay together, longest first, and the prompts go by their longest."""
    by_prompt: dict[tuple[int, ...], list[Passage]] = {}
    for passage in sorted(passages, key=lambda passage: -passage.tokens):
        by_prompt.setdefault(passage.prompt, []).append(passage)
    return deque(passage for shared in by_prompt.values() for passage in shared)


def _take(pop: Callable[[], Passage], waiting: deque[Passage], tokens: int) -> list[Passage]:
    """Entries from one end of `waiting`, until their responses have so many tokens."""
    taken = []
    while waiting and tokens > 0:
        taken.append(pop())
        tokens -= len(taken[-1].response)
    return taken


def _fill(bins: Pass, passages: Sequence[Passage]) -> list[Passage]:
    """Adds each passage beside its prompt if it can, and else to the emptiest shard. Returns those left over."""
    left = []
    for passage in passages:
        with_room = [shard_bin for shard_bin in bins if shard_bin.used + len(passage.response) <= shard_bin.size]
        with_room.sort(key=lambda shard_bin: (passage.opening not in shard_bin.by_prompt, shard_bin.used))
        if not any(shard_bin.take(passage) for shard_bin in with_room):
            left.append(passage)
    return left


def _response_tokens(passages: Iterable[Passage]) -> int:
    return sum(len(passage.response) for passage in passages)


def _granule(size: int) -> int:
    """Attention works in blocks, so a size is a multiple of this."""
    if size >= 4096:
        return 512
    return 64 if size >= 256 else 8


class Inputs(NamedTuple):
    tokens_BT: Any
    positions_BT: Any
    places: Any  # of the rows, in the form that the attention kernel takes
    order: Order
    routing: Routing


class Buffers(NamedTuple):
    """One micro-batch of gradient accumulation, which the code calls a pass: a buffer for each shard."""

    inputs: Inputs
    targets_BT: Any  # the token that follows each input
    cells_BT: Any  # where its score goes in the batch's table; NO_CELL outside the responses
    guide_inputs: Inputs | None = None  # the taught responses in the same places, with the guide's prompts
    temperatures_BT: Any = None  # only where a response has its own; 0 stands for the policy's


def lay_out(bins: Pass, replayed: RouteShape | None = None) -> Buffers:
    """A pass as the arrays that the model reads. Responses come first, end to end, then prompts, then padding.

    With `replayed`, the passages' routes are given to it.
    """
    shape = len(bins), bins[0].size
    targets_BT = np.zeros(shape, np.int32)
    cells_BT = np.full(shape, NO_CELL, np.int32)
    temperatures_BT = np.zeros(shape, np.float32)
    for shard, shard_bin in enumerate(bins):
        for passage, span in _spans(shard_bin, _student_prompt):
            own = slice(span.own.start, span.own.stop)
            targets_BT[shard, own] = passage.response
            cells_BT[shard, own] = np.arange(passage.cell, passage.cell + len(passage.response))
            temperatures_BT[shard, own] = passage.temperature or 0
    is_taught = any(passage.guide_prompt for passage in passages_of(bins))
    return Buffers(
        inputs=_inputs(bins, _student_prompt, replayed),
        targets_BT=targets_BT,
        cells_BT=cells_BT,
        guide_inputs=_inputs(bins, _guide_prompt) if is_taught else None,
        temperatures_BT=temperatures_BT if temperatures_BT.any() else None,
    )


def _inputs(bins: Pass, prompt_of: PromptOf, replayed: RouteShape | None = None) -> Inputs:
    """A response without a prompt leaves its place as padding."""
    size = bins[0].size
    tokens_BT = np.zeros((len(bins), size), np.int32)
    positions_BT = np.zeros((len(bins), size), np.int32)
    routing = Routing(np.zeros(tokens_BT.shape, bool))
    if replayed:
        routing = Routing(routing.is_real_BT, np.zeros(tokens_BT.shape, bool), replayed.zeros(*tokens_BT.shape))
    spans_by_shard: list[list[Span]] = [[] for _ in bins]
    for shard, shard_bin in enumerate(bins):
        for passage, span in _spans(shard_bin, prompt_of):
            text = np.concatenate([prompt_of(passage)[0], passage.response])
            span.write(tokens_BT[shard], text[:-1])
            span.write(positions_BT[shard], np.arange(span.length))
            span.write(routing.is_real_BT[shard], np.ones(span.length, bool))
            if replayed and passage.routes is not None:
                span.write(routing.is_given_BT[shard], np.ones(span.length, bool))
                span.write(routing.given_BTR[shard], passage.routes)
            spans_by_shard[shard].append(span)
    places = bins[0].kernel.lay_out(size, spans_by_shard)
    return Inputs(tokens_BT, positions_BT, places, reading_order(size, spans_by_shard), routing)


def _spans(shard_bin: Bin, prompt_of: PromptOf) -> Iterator[tuple[Passage, Span]]:
    """Where each passage that has a prompt lies. Its own tokens start with the prompt's last."""
    passages = list(passages_of([shard_bin]))
    prompts: dict[Hashable, range] = {}
    next_response = 0
    next_prompt = sum(len(passage.response) for passage in passages)
    for passage in passages:
        own = range(next_response, next_response + len(passage.response))
        next_response = own.stop
        opening = prompt, _ = prompt_of(passage)
        if not prompt:
            continue
        if opening not in prompts:
            prompts[opening] = range(next_prompt, next_prompt + len(prompt) - 1)
            next_prompt = prompts[opening].stop
        yield passage, Span(prompts[opening], own)


def routes_in(bins: Pass, routes_BTR: np.ndarray) -> Iterator[tuple[Passage, np.ndarray]]:
    """Each passage with its part of a pass's routes."""
    for shard_bin, routes_TR in zip(bins, routes_BTR, strict=True):
        for passage, span in _spans(shard_bin, _student_prompt):
            yield passage, np.concatenate([routes_TR[part.start : part.stop] for part in (span.prompt, span.own)])


def _student_prompt(passage: Passage) -> tuple[tuple[int, ...], bytes]:
    return passage.opening


def _guide_prompt(passage: Passage) -> tuple[tuple[int, ...], bytes]:
    return passage.guide_prompt, b""
