"""Keeps the decode slots full from a queue of jobs. What it does depends only on the jobs and their order."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hintrl.interface.method import MOST_CHOICES
from hintrl.model.paged import KERNEL_PAGES
from hintrl.model.spec import Params
from hintrl.sampling import splice
from hintrl.sampling.engine import Engine, Slots, Windows
from hintrl.sampling.jobs import Completion, Job
from hintrl.sampling.pages import page_names
from hintrl.sampling.shard import Row, Shard, Window
from hintrl.sampling.stops import StopStrings
from hintrl.support import ladder
from hintrl.support.seeding import derive_seed
from hintrl.support.tally import Tally

FEWEST_SLOTS = 4
COPIES_AT_ONCE = 32
SPARE_SHARE = 8  # one slot in this many is kept from later steps, so that a retry can start at once


@dataclass(frozen=True)
class Paging:
    """The sampler's sizes, on each shard."""

    shards: int
    slots: int
    pages: int
    page_tokens: int
    prefill_pages: int  # the most that one call prefills
    longest: int  # tokens that a row is expected to reach. A longer one costs another shape

    @property
    def widths(self) -> list[int]:
        return ladder.rungs(self.slots, FEWEST_SLOTS, 6)

    @property
    def prefill_widths(self) -> list[int]:
        return sorted({-(-self.prefill_pages // 4), self.prefill_pages})

    def table_width(self, pages: int = 0) -> int:
        return ladder.doubled(ladder.round_up(-(-self.longest // self.page_tokens), KERNEL_PAGES), pages)


class Sampler:
    """`submit` jobs at any time, and call `advance` while it is `busy`. Give it params to `use` first."""

    def __init__(self, engine: Engine, paging: Paging, stop_strings: StopStrings | None = None) -> None:
        self.engine, self.paging, self.stop_strings = engine, paging, stop_strings
        self.tally = Tally()
        self.shards: list[Shard] = []  # none while there is no pool
        self.waiting: list[Row] = []  # a heap, with the oldest on top
        self.out_of_pages: list[Shard] = []  # those that have a slot for the oldest, but no pages
        self._unfinished: dict[Job, tuple[list[Completion], set[int]]] = {}
        self._homes: dict[tuple[int, ...], Shard] = {}  # where each bare prompt last started
        self._numbers, self._weight_step = itertools.count(), 0

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def use(self, params: Params, step: int = 0, tally: Tally | None = None) -> None:
        """`step`: how many steps these weights have had. Unfinished rows go on with them."""
        self._free_pool()
        self.engine.use(params)
        self._weight_step, self.tally = step, tally or Tally()

    def release(self) -> None:
        """Frees the pool and the decode copy of the weights, to leave the memory to the update."""
        self.use({}, tally=self.tally)

    def submit(self, job: Job) -> None:
        names = page_names(job.prompt[:-1], self.paging.page_tokens)
        seams, number = splice.find_seams(job.bare_prompt or job.prompt, job.prompt), next(self._numbers)
        rows = [
            Row((job.step, number, index), job, names, seams, limit, divmod(derive_seed(job.seed, index), 2**32))
            for index, limit in enumerate(job.limits)
        ]
        self._unfinished[job] = [row.completion for row in rows], set(range(job.count))
        self._wait(rows)
        if self.shards and self._pages_needed(job) > self.shards[0].pages.count:
            self._free_pool()

    def clear(self) -> None:
        """Drops all jobs, and the pool."""
        self._free_pool()
        self.waiting, self._unfinished = [], {}

    def generate(self, jobs: Iterable[Job]) -> list[list[Completion]]:
        """Runs jobs to their end. The results are in the jobs' order."""
        results: dict[Job, list[Completion]] = {job: [] for job in jobs}
        for job in results:
            self.submit(job)
        while self.busy:
            results.update(self.advance())
        return list(results.values())

    def text_of(
        self, completion: Completion, decode: Callable[[Sequence[int]], str], stops: StopStrings | None = None
    ) -> str:
        """Without whatever stopped it. `stops` are its job's own, if it had any."""
        text = decode(completion.tokens[: -1 if completion.ends_in_stop_id else None])
        return stops.trim(text) if (stops := stops or self.stop_strings) else text

    def advance(self) -> list[tuple[Job, list[Completion]]]:
        """Fills free slots, decodes one chunk, and returns the jobs that it completed."""
        if not self.shards:
            pages, size = max(self.paging.pages, *map(self._pages_needed, self._unfinished)), self.paging.page_tokens
            self.engine.allocate(pages, size)
            self.shards = [Shard(pages, size, self.engine.rule.chunk) for _ in range(self.paging.shards)]
        for shard in self.shards:
            self._wait(set_aside := shard.grow())
            self.tally.add("sampler/set_aside", len(set_aside))
        self._admit()
        self.tally.average("sampler/short_of_pages", bool(self.out_of_pages))
        self._prefill()
        self._decode()
        done = [job for job, (_, open_rows) in self._unfinished.items() if not open_rows]
        return [(job, self._unfinished.pop(job)[0]) for job in done]

    def _pages_needed(self, job: Job) -> int:
        return -(-(len(job.prompt) + max(job.limits)) // self.paging.page_tokens) + 1

    def _wait(self, rows: Iterable[Row]) -> None:
        for row in rows:
            heapq.heappush(self.waiting, row)

    def _free_pool(self) -> None:
        self._wait(row for shard in self.shards for row in shard.rows)
        self.shards, self._homes = [], {}
        self.engine.allocate(0, 0)

    def _admit(self) -> None:
        """Oldest first. A row goes where its prompt's pages are if it can, and else to the emptiest shard."""
        spare, self.out_of_pages = self.paging.slots // SPARE_SHARE, []
        earliest = min(job.step for job in self._unfinished)
        while self.waiting:
            row, job = self.waiting[0], self.waiting[0].job
            slots = self.paging.slots - spare * (job.step > earliest)
            home = self._homes.get(bare := tuple(job.bare_prompt or job.prompt))
            # Among several shards, a group waits for one that has slots for all of it.
            whole = len(self.shards) > 1 and not row.age[-1] and not row.completion.tokens
            wanted = max(min(job.count, spare), 1) if whole else 1
            free = [shard for shard in self.shards if len(shard.rows) + wanted <= slots]
            free.sort(key=lambda shard: (shard is not home, -shard.pages.available))
            if not (shard := next((shard for shard in free if shard.has_room(row)), None)):
                self.out_of_pages = free
                break
            reused = shard.admit(heapq.heappop(self.waiting))
            self._homes[bare] = shard
            self.tally.add("sampler/reused_tokens", reused)
            self.tally.add("sampler/prefilled_tokens", row.cached - reused)

    def _prefill(self) -> None:
        paging, shards = self.paging, self.shards
        most = max(len(shard.windows) for shard in shards)
        for at in range(0, most, paging.prefill_pages):
            width = next(width for width in paging.prefill_widths if width >= min(most - at, paging.prefill_pages))
            self.engine.prefill(windows_of(paging, width, [shard.windows[at : at + width] for shard in shards]))
        for at in range(0, max(len(shard.copies) for shard in shards), COPIES_AT_ONCE):
            pages = np.full((2, len(shards), COPIES_AT_ONCE), -1, np.int32)
            for number, shard in enumerate(shards):
                if copies := shard.copies[at : at + COPIES_AT_ONCE]:
                    pages[:, number, : len(copies)] = np.transpose(copies)
            self.engine.copy(*pages)
        for shard in shards:
            shard.prefilled()

    def _decode(self) -> None:
        width = next(width for width in self.paging.widths if width >= max(len(shard.rows) for shard in self.shards))
        gained_BS, chosen = self.engine.decode(slots_of(self.paging, width, [shard.rows for shard in self.shards]))
        steps = int(gained_BS.max())
        self.tally.average("sampler/live_share", gained_BS.mean() / steps, steps * gained_BS.size)
        for number, shard in enumerate(self.shards):
            self.tally.average("sampler/pool_share", 1 - shard.pages.available / shard.pages.count, steps)
            columns = (x[:, number, : len(shard.rows)].T.tolist() for x in chosen)
            for row, count, *new in zip(shard.rows, gained_BS[number].tolist(), *columns, strict=False):
                self._extend(row, *(x[:count] for x in new))
                if row.completion.finished or len(row.completion.tokens) == row.limit:
                    shard.release(row)
                    self._unfinished[row.job][1].remove(row.age[-1])
            shard.rows = [row for row in shard.rows if row.pages]

    def _extend(self, row: Row, tokens: list[int], log_probs: list[float], entropies: list[float]) -> None:
        completion, stops = row.completion, row.job.stop_strings or self.stop_strings
        before = len(completion.tokens)
        completion.tokens += tokens
        if stops and (end := stops.find_end(completion.tokens, before)):
            del completion.tokens[end:]
            completion.ends_in_stop_string = True
        count = len(completion.tokens) - before
        completion.log_probs += log_probs[:count]
        completion.entropies += entropies[:count]
        completion.weight_steps += [self._weight_step] * count
        completion.ends_in_stop_id = completion.tokens[-1] in self.engine.rule.stop_ids


def windows_of(paging: Paging, width: int, by_shard: Sequence[Sequence[Window]]) -> Windows:
    shape, size = (paging.shards, width), paging.page_tokens
    most_pages = max((len(window.table) for windows in by_shard for window in windows), default=0)
    start, end, *lengths = np.zeros((4, *shape), np.int32)
    pieces = splice.Pieces(*np.zeros((2, *shape, size), np.int32), *lengths)
    table = np.zeros((*shape, paging.table_width(most_pages)), np.int32)
    for shard, windows in enumerate(by_shard):
        for place, (row, first, last, pages) in enumerate(windows):
            at, job = (shard, place), row.job
            start[at], end[at], table[*at, : len(pages)] = first, last, pages
            in_prompt = max(min(last, len(job.prompt)), first)
            cut = splice.cut(job.bare_prompt or job.prompt, job.prompt, row.seams, first, in_prompt, size)
            written = row.completion.tokens[max(first - len(job.prompt), 0) : max(last - len(job.prompt), 0)]
            cut.bare_U[in_prompt - first - cut.hint_length :][: len(written)] = written
            for column, value in zip(pieces, cut, strict=True):
                column[at] = value
    return Windows(pieces, start, end, table)


def slots_of(paging: Paging, width: int, by_shard: Sequence[Sequence[Row]]) -> Slots:
    shape = paging.shards, width
    numbers, temperature, key = np.zeros((*shape, 4), np.int32), np.ones(shape, np.float32), np.zeros((*shape, 2), "u4")
    most_pages = max((len(row.pages) for rows in by_shard for row in rows), default=0)
    table = np.zeros((*shape, paging.table_width(most_pages)), np.int32)
    choices = np.full((*shape, MOST_CHOICES), -1, np.int32)
    for shard, rows in enumerate(by_shard):
        for slot, row in enumerate(rows):
            at, tokens = (shard, slot), row.completion.tokens
            numbers[at] = (tokens or row.job.prompt)[-1], row.cached, len(tokens), row.limit
            temperature[at], key[at], table[shard, slot, : len(row.pages)] = row.job.temperature, row.key, row.pages
            choices[*at, : len(row.job.choices)] = row.job.choices
    return Slots(*(numbers[..., column].copy() for column in range(4)), temperature, key, table, choices)  # type: ignore[call-arg]
