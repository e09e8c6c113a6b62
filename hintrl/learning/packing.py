"""Lays responses out in buffers of a fixed number of tokens, with each prompt once beside those that share it."""

from collections.abc import Iterator, Sequence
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

    @property
    def tokens(self) -> int:
        """A prompt's last token is the first input of each of its responses, and a response's last is no input."""
        return len(self.prompt) - 1 + len(self.response)


class Buffers(NamedTuple):
    """One pass: a buffer for each shard. Responses come first, end to end, then prompts, then padding."""

    tokens_BT: Any
    positions_BT: Any
    spans: Spans
    targets_BT: Any
    cells_BT: Any  # NO_CELL outside the responses


@dataclass
class Load:
    """What one buffer holds."""

    size: int
    used: int = 0
    by_prompt: dict[tuple[int, ...], list[Entry]] = field(default_factory=dict)

    def take(self, entry: Entry) -> bool:
        added = len(entry.response) if entry.prompt in self.by_prompt else entry.tokens
        if fits := self.used + added <= self.size:
            self.by_prompt.setdefault(entry.prompt, []).append(entry)
            self.used += added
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
    shape = len(loads), loads[0].size
    tokens, positions, targets, prompt_start, prompt_end = np.zeros((5, *shape), np.int32)
    own_start = np.tile(np.arange(shape[1], dtype=np.int32), (shape[0], 1))  # padding sees only itself
    cells = np.full(shape, NO_CELL, np.int32)
    for shard, load in enumerate(loads):
        row_at, prompt_at = 0, sum(len(entry.response) for entry in entries_of([load]))
        for (*shared, last), entries in load.by_prompt.items():
            prompt = shard, slice(prompt_at, prompt_at + len(shared))
            tokens[prompt], positions[prompt], own_start[prompt] = shared, np.arange(len(shared)), prompt_at
            for _, response, cell in entries:
                row, steps = (shard, slice(row_at, row_at + len(response))), np.arange(len(response))
                tokens[row], targets[row] = (last, *response[:-1]), response
                positions[row], cells[row] = len(shared) + steps, cell + steps
                own_start[row], prompt_start[row], prompt_end[row] = row_at, prompt_at, prompt_at + len(shared)
                row_at += len(response)
            prompt_at += len(shared)
    return Buffers(tokens, positions, Spans(own_start, prompt_start, prompt_end), targets, cells)


def _granule(size: int) -> int:
    """Attention works in blocks."""
    return 512 if size >= 4096 else 64 if size >= 256 else 8
