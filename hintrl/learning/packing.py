"""Lays responses out in buffers of a fixed number of tokens, with each prompt once beside those that share it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hintrl.model.packed import Spans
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
    spans: Spans


class Buffers(NamedTuple):
    """One pass: a buffer for each shard. Responses come first, end to end, then prompts, then padding."""

    tokens_BT: Any
    positions_BT: Any
    spans: Spans
    targets_BT: Any
    cells_BT: Any  # NO_CELL outside the responses
    teacher: Inputs | None = None  # the taught responses in the same places, with the teacher's prompts


@dataclass
class Load:
    """What one buffer holds."""

    size: int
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
        if fits := max(used, teacher_used) <= self.size:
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
        loads, left = [Load(size) for _ in range(self.shards)], []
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
    """A response without a prompt leaves its place as padding."""
    shape = len(loads), loads[0].size
    tokens, positions, prompt_start, prompt_end = np.zeros((4, *shape), np.int32)
    own_start = np.tile(np.arange(shape[1], dtype=np.int32), (shape[0], 1))  # padding sees only itself
    for shard, load in enumerate(loads):
        entries, starts = list(entries_of([load])), dict[tuple[int, ...], int]()
        row_at, free = 0, sum(len(entry.response) for entry in entries)
        for entry in entries:
            row = shard, slice(row_at, row_at := row_at + len(entry.response))
            if not (prompt := prompt_of(entry)):
                continue
            shared = len(prompt) - 1
            if prompt not in starts:
                starts[prompt], place = free, (shard, slice(free, free + shared))
                tokens[place], positions[place], own_start[place] = prompt[:-1], np.arange(shared), free
                free += shared
            tokens[row], positions[row] = (prompt[-1], *entry.response[:-1]), shared + np.arange(len(entry.response))
            own_start[row], prompt_start[row], prompt_end[row] = row[1].start, starts[prompt], starts[prompt] + shared
    return Inputs(tokens, positions, Spans(own_start, prompt_start, prompt_end))


def _granule(size: int) -> int:
    """Attention works in blocks."""
    return 512 if size >= 4096 else 64 if size >= 256 else 8
