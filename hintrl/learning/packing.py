"""Shares responses out among buffers of a fixed number of tokens, with each prompt once beside those that have it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hintrl.model.attention.interface import Footprint, PackedKernel
from hintrl.model.attention.plain import PlainPacked
from hintrl.support import ladder

PASSES_IN_VIEW = 2  # a pass is filled from so many passes' worth of the longest waiting entries, and of the shortest
MOST_SIZES = 3


class Entry(NamedTuple):
    """A response to score under a prompt. Its tokens' results go to a flat table, from `cell` on."""

    prompt: tuple[int, ...]
    response: Any  # token ids
    cell: int
    guide_prompt: tuple[int, ...] = ()  # if it is taught
    temperature: float | None = None  # unset, it is the policy's

    @property
    def tokens(self) -> int:
        """A prompt's last token is the first input of each of its responses, and a response's last is no input."""
        return max(len(self.prompt), len(self.guide_prompt)) - 1 + len(self.response)


@dataclass
class Load:
    """What one buffer holds. The guide reads a second one, with the same responses after prompts of its own."""

    size: int
    kernel: PackedKernel
    footprint: Footprint = field(default_factory=Footprint)
    used: int = 0
    by_prompt: dict[tuple[int, ...], list[Entry]] = field(default_factory=dict)
    guide_used: int = 0
    guide_prompts: set[tuple[int, ...]] = field(default_factory=set)

    def take(self, entry: Entry) -> bool:
        """Adds the entry, if it fits both buffers and the attention kernel. Returns whether it did."""
        used = self.used + len(entry.response)
        if entry.prompt not in self.by_prompt:
            used += len(entry.prompt) - 1
        guide_used = self.guide_used + len(entry.response)
        if entry.guide_prompt and entry.guide_prompt not in self.guide_prompts:
            guide_used += len(entry.guide_prompt) - 1
        footprint = self.footprint.with_row(entry.tokens)
        if max(used, guide_used) > self.size or not self.kernel.holds(self.size, footprint):
            return False

        self.by_prompt.setdefault(entry.prompt, []).append(entry)
        self.guide_prompts.add(entry.guide_prompt)
        self.used = used
        self.guide_used = guide_used
        self.footprint = footprint
        return True


Pass = list[Load]  # one for each shard


def entries_of(loads: Pass) -> Iterator[Entry]:
    for load in loads:
        for entries in load.by_prompt.values():
            yield from entries


def real_tokens(entries: Sequence[Entry]) -> int:
    """What no packing could avoid: every response, and each prompt once."""
    prompts = {entry.prompt for entry in entries}
    return _response_tokens(entries) + sum(len(prompt) - 1 for prompt in prompts)


@dataclass(frozen=True)
class Packer:
    shards: int
    buffer_tokens: int
    longest: int  # the most tokens that a prompt and a response are expected to have together
    kernel: PackedKernel = field(default_factory=PlainPacked)

    @property
    def sizes(self) -> list[int]:
        """Of the buffers, in rising order. Each costs a compilation. The smaller ones are for the end of a batch."""
        whole = self.buffer_tokens
        shares = [ladder.round_up(ladder.parts(whole, parts), _granule(whole)) for parts in (4, 2)]
        sizes = {whole, *(size for size in shares if size < whole)}
        if self.longest > whole:
            sizes.add(ladder.round_up(self.longest, _granule(self.longest)))
        return sorted(sizes)[-MOST_SIZES:]

    def pack(self, entries: Sequence[Entry]) -> list[Pass]:
        """Passes that hold each entry once. Prompts with long responses go first, and short ones fill the gaps."""
        waiting = _in_packing_order(entries)
        tokens_left = _response_tokens(waiting)
        passes: list[Pass] = []
        while waiting:
            ending = self._ending(list(waiting)) if tokens_left <= self.buffer_tokens * self.shards else []
            if ending:
                return passes + ending
            passes.append(self._next_pass(waiting))
            tokens_left -= _response_tokens(entries_of(passes[-1]))
        return passes

    def _next_pass(self, waiting: deque[Entry]) -> Pass:
        """Takes a pass out of `waiting`. It looks only at the two ends, so that packing takes linear time."""
        in_view = PASSES_IN_VIEW * self.sizes[-1] * self.shards
        from_front = _take(waiting.popleft, waiting, in_view)
        from_back = _take(waiting.pop, waiting, in_view)[::-1]
        candidates = from_front + from_back
        longest = max(entry.tokens for entry in candidates)
        size = self.buffer_tokens if longest <= self.buffer_tokens else ladder.doubled(self.sizes[-1], longest)
        loads = self._empty_loads(size, candidates)
        waiting.extendleft(reversed(_fill(loads, from_front)))
        waiting.extend(_fill(loads, from_back))
        return loads

    def _ending(self, entries: list[Entry]) -> list[Pass]:
        """Passes that hold all the entries in fewer tokens than a whole one has, if there are any."""
        smaller = [size for size in self.sizes if size < self.buffer_tokens]
        one_of_each = smaller[::-1]
        for sizes in [*([size] for size in smaller), one_of_each]:
            saves_tokens = sum(sizes) < self.buffer_tokens
            may_fit = _response_tokens(entries) <= sum(sizes) * self.shards
            if not (saves_tokens and may_fit):
                continue
            left = entries
            passes = []
            for size in sizes:
                passes.append(self._empty_loads(size, left))
                left = _fill(passes[-1], left)
            if not left:
                return passes
        return []

    def _empty_loads(self, size: int, candidates: Sequence[Entry]) -> Pass:
        longest = max((entry.tokens for entry in candidates if entry.tokens <= size), default=0)
        return [Load(size, self.kernel, Footprint(longest=longest)) for _ in range(self.shards)]


def _in_packing_order(entries: Sequence[Entry]) -> deque[Entry]:
    """The entries of one prompt stay together, longest first, and the prompts go by their longest."""
    by_prompt: dict[tuple[int, ...], list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: -entry.tokens):
        by_prompt.setdefault(entry.prompt, []).append(entry)
    return deque(entry for shared in by_prompt.values() for entry in shared)


def _take(pop: Callable[[], Entry], waiting: deque[Entry], tokens: int) -> list[Entry]:
    """Entries from one end of `waiting`, until their responses have so many tokens."""
    taken = []
    while waiting and tokens > 0:
        taken.append(pop())
        tokens -= len(taken[-1].response)
    return taken


def _fill(loads: Pass, entries: Sequence[Entry]) -> list[Entry]:
    """Adds each entry beside its prompt if it can, and else to the emptiest shard. Returns those left over."""
    left = []
    for entry in entries:
        with_room = [load for load in loads if load.used + len(entry.response) <= load.size]
        with_room.sort(key=lambda load: (entry.prompt not in load.by_prompt, load.used))
        if not any(load.take(entry) for load in with_room):
            left.append(entry)
    return left


def _response_tokens(entries: Iterable[Entry]) -> int:
    return sum(len(entry.response) for entry in entries)


def _granule(size: int) -> int:
    """Attention works in blocks, so a size is a multiple of this."""
    if size >= 4096:
        return 512
    return 64 if size >= 256 else 8
