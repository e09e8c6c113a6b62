"""Lays responses out in buffers of a fixed number of tokens, with each prompt once beside those that share it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hintrl.model.attention.interface import Footprint, PackedKernel, Span
from hintrl.model.attention.plain import PlainPacked
from hintrl.support import ladder

NO_CELL = np.iinfo(np.int32).max


class Entry(NamedTuple):
    """A response to score under a prompt. Its tokens' results go to a flat table, from `cell` on."""

    prompt: tuple[int, ...]
    response: tuple[int, ...]
    cell: int
    teacher_prompt: tuple[int, ...] = ()  # if it is taught

    @property
    def tokens(self) -> int:
        """A prompt's last token is the first input of each of its responses, and a response's last is no input."""
        return max(len(self.prompt), len(self.teacher_prompt)) - 1 + len(self.response)


class Inputs(NamedTuple):
    tokens_BT: Any
    positions_BT: Any
    places: Any  # of the rows, in the form that the attention kernel takes


class Buffers(NamedTuple):
    """One pass: a buffer for each shard. Responses come first, end to end, then prompts, then padding."""

    tokens_BT: Any
    positions_BT: Any
    places: Any  # of the rows, in the form that the attention kernel takes
    targets_BT: Any
    cells_BT: Any  # NO_CELL outside the responses
    teacher: Inputs | None = None  # the taught responses in the same places, with the teacher's prompts


@dataclass
class Load:
    """What one buffer holds."""

    size: int
    kernel: PackedKernel
    footprint: Footprint = Footprint()
    used: int = 0
    by_prompt: dict[tuple[int, ...], list[Entry]] = field(default_factory=dict)
    teacher_used: int = 0
    teacher_prompts: set[tuple[int, ...]] = field(default_factory=set)

    def take(self, entry: Entry) -> bool:
        """It must fit the student's buffer and the teacher's."""
        prompt, response, _, told = entry
        used = self.used + len(response) + (len(prompt) - 1) * (prompt not in self.by_prompt)
        teacher_used = (
            self.teacher_used + len(response) + (len(told) - 1 if told and told not in self.teacher_prompts else 0)
        )
        footprint = self.footprint.with_row(entry.tokens)
        if fits := max(used, teacher_used) <= self.size and self.kernel.holds(self.size, footprint):
            self.footprint = footprint
            self.by_prompt.setdefault(prompt, []).append(entry)
            self.teacher_prompts.add(told)
            self.used, self.teacher_used = used, teacher_used
        return fits


Pass = list[Load]


def entries_of(loads: Pass) -> Iterator[Entry]:
    return (entry for load in loads for entries in load.by_prompt.values() for entry in entries)


@dataclass(frozen=True)
class Packer:
    shards: int
    buffer_tokens: int
    longest: int  # the most tokens that a prompt and a response are expected to have together
    kernel: PackedKernel = PlainPacked()

    @property
    def sizes(self) -> list[int]:
        """Each costs a compilation. The smaller ones are for the end of a batch."""
        halves = [ladder.round_up(-(-self.buffer_tokens // parts), _granule(self.buffer_tokens)) for parts in (4, 2)]
        longer = [ladder.round_up(self.longest, _granule(self.longest))] * (self.longest > self.buffer_tokens)
        return sorted({*(size for size in halves if size < self.buffer_tokens), self.buffer_tokens, *longer})[-3:]

    def pack(self, entries: Sequence[Entry]) -> list[Pass]:
        """Prompts with long responses go first, so that short responses are left to fill the gaps and the end."""
        by_prompt: dict[tuple[int, ...], list[Entry]] = {}
        for entry in sorted(entries, key=lambda entry: -entry.tokens):
            by_prompt.setdefault(entry.prompt, []).append(entry)
        waiting = [entry for shared in by_prompt.values() for entry in shared]
        passes: list[Pass] = []
        while waiting:
            if ending := self._ending(waiting):
                return passes + ending
            longest = max(entry.tokens for entry in waiting)
            size = self.buffer_tokens if longest <= self.buffer_tokens else ladder.doubled(self.sizes[-1], longest)
            loads, waiting = self._fill(waiting, size)
            passes.append(loads)
        return passes

    def _ending(self, entries: list[Entry]) -> list[Pass]:
        """Passes that hold all the entries in fewer tokens than a whole one has, if there are any."""
        smaller = [size for size in self.sizes if size < self.buffer_tokens]
        for sizes in [*([size] for size in smaller), smaller[::-1]]:
            if sum(sizes) >= self.buffer_tokens or sum(len(e.response) for e in entries) > sum(sizes) * self.shards:
                continue
            waiting, passes = entries, []
            for size in sizes:
                loads, waiting = self._fill(waiting, size)
                passes.append(loads)
            if not waiting:
                return passes
        return []

    def _fill(self, entries: list[Entry], size: int) -> tuple[Pass, list[Entry]]:
        """Each entry joins its prompt if it can, and else goes to the emptiest shard. Returns those left over too."""
        longest = max((entry.tokens for entry in entries if entry.tokens <= size), default=0)
        loads, left = [Load(size, self.kernel, Footprint(longest=longest)) for _ in range(self.shards)], []
        for entry in entries:
            preferred = sorted(loads, key=lambda load: (entry.prompt not in load.by_prompt, load.used))
            if not any(load.take(entry) for load in preferred):
                left.append(entry)
        return loads, left


def real_tokens(entries: Sequence[Entry]) -> int:
    """What no packing could avoid: every response, and each prompt once."""
    return sum(len(entry.response) for entry in entries) + sum(len(x) - 1 for x in {entry.prompt for entry in entries})


def lay_out(loads: Pass) -> Buffers:
    targets, cells = (
        np.zeros((len(loads), loads[0].size), np.int32),
        np.full((len(loads), loads[0].size), NO_CELL, np.int32),
    )
    for shard, load in enumerate(loads):
        at = 0
        for entry in entries_of([load]):
            row = shard, slice(at, at := at + len(entry.response))
            targets[row], cells[row] = entry.response, entry.cell + np.arange(len(entry.response))
    taught = any(entry.teacher_prompt for entry in entries_of(loads))
    teacher = _inputs(loads, lambda entry: entry.teacher_prompt) if taught else None
    return Buffers(*_inputs(loads, lambda entry: entry.prompt), targets, cells, teacher)


def _inputs(loads: Pass, prompt_of: Callable[[Entry], tuple[int, ...]]) -> Inputs:
    """What the model reads. A response without a prompt leaves its place as padding."""
    size = loads[0].size
    tokens_BT = np.zeros((len(loads), size), np.int32)
    positions_BT = np.zeros((len(loads), size), np.int32)
    spans_by_shard = []
    for shard, load in enumerate(loads):
        spans = []
        for entry, span in _spans(load, prompt_of):
            places = span.places
            tokens_BT[shard, places] = prompt_of(entry) + entry.response[:-1]
            positions_BT[shard, places] = np.arange(len(places))
            spans.append(span)
        spans_by_shard.append(spans)
    return Inputs(tokens_BT, positions_BT, loads[0].kernel.lay_out(size, spans_by_shard))


def _spans(load: Load, prompt_of: Callable[[Entry], tuple[int, ...]]) -> Iterator[tuple[Entry, Span]]:
    """Where each entry that has a prompt lies. Its own tokens start with the prompt's last."""
    entries = list(entries_of([load]))
    prompts: dict[tuple[int, ...], range] = {}
    next_response = 0
    next_prompt = sum(len(entry.response) for entry in entries)
    for entry in entries:
        own = range(next_response, next_response + len(entry.response))
        next_response = own.stop
        prompt = prompt_of(entry)
        if not prompt:
            continue
        if prompt not in prompts:
            prompts[prompt] = range(next_prompt, next_prompt + len(prompt) - 1)
            next_prompt = prompts[prompt].stop
        yield entry, Span(prompts[prompt], own)


def _granule(size: int) -> int:
    """Attention works in blocks."""
    return 512 if size >= 4096 else 64 if size >= 256 else 8
