"""Continuous batching: keeps the decode slots full from a queue. It depends only on the jobs and their order."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hintrl.model.decoder import Routes
from hintrl.model.spec import Params
from hintrl.sampling import inputs, splice
from hintrl.sampling.engine import Engine
from hintrl.sampling.inputs import Paging
from hintrl.sampling.jobs import Bookmark, Completion, Job
from hintrl.sampling.next_token import Choice
from hintrl.sampling.pages import page_names
from hintrl.sampling.shard import Age, Continuation, Prefill, RecurrentShard, Shard
from hintrl.sampling.stops import StopStrings
from hintrl.support import buckets
from hintrl.support.seeding import derive_seed
from hintrl.support.tally import Tally

SPARE_SHARE = 8  # one slot in this many is kept from later steps, so that a retry can start at once


class _Unfinished(NamedTuple):
    completions: list[Completion]
    open_rows: set[int]


class Sampler:
    """Decodes jobs with continuous batching and prefix caching.

    `submit` jobs at any time, and call `advance` while it is `busy`. Give it params to `use` first.
    """

    def __init__(
        self, engine: Engine, paging: Paging, stop_strings: StopStrings | None = None, keeps_routes: bool = False
    ) -> None:
        self.keeps_routes = keeps_routes and bool(engine.model.spec.route_shape)  # for the update to replay
        self.engine = engine
        self.paging = paging
        self.stop_strings = stop_strings
        self.tally = Tally()
        self.shards: list[Shard] = []  # none while there is no pool
        self.waiting: list[Continuation] = []  # a heap, with the oldest on top
        self.out_of_pages: list[Shard] = []  # those that have a slot for the oldest, but no pages
        self._unfinished: dict[Job, _Unfinished] = {}
        self._homes: dict[tuple[int, ...], Shard] = {}  # where each bare prompt last started
        self._submitted = 0
        self._weight_step = 0

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def use(self, params: Params, step: int = 0, tally: Tally | None = None) -> None:
        """Takes weights that have had `step` steps. Unfinished rows go on with them."""
        self.free_pool()
        for row in self.waiting:
            row.routes = []  # they were other weights' choice
        self.engine.use(params)
        self._weight_step = step
        self.tally = tally or Tally()

    def release(self) -> None:
        """Frees the pool and the decode copy of the weights, to leave the memory to the update."""
        self.use({}, tally=self.tally)

    def free_pool(self) -> None:
        """Frees the KV cache. Unfinished rows are prefilled again when they go on."""
        for shard in self.shards:
            self._wait(shard.rows)
        self.shards = []
        self._homes = {}
        self.engine.allocate(0, 0, 0)

    def has_jobs_up_to(self, step: int) -> bool:
        return any(job.step <= step for job in self._unfinished)

    def submit(self, job: Job) -> None:
        names = page_names(job.prompt[:-1], self.paging.page_tokens)
        seams = splice.find_seams(job.bare, job.prompt)
        # A later turn keeps its episode's place, so that it starts before others have taken its pages.
        place = job.after.job if job.after else self._submitted
        rows = []
        for index, limit in enumerate(job.limits):
            key = divmod(derive_seed(job.seed, index), 2**32)
            rows.append(Continuation(Age(job.step, place, index), job, names, seams, limit, key))
        if job.after and job.after.routes is not None and job.after.weight_step == self._weight_step:
            for row in rows:
                row.routes = [job.after.routes]
        self._submitted += 1
        self._unfinished[job] = _Unfinished([row.completion for row in rows], set(range(job.count)))
        self._wait(rows)
        if self.shards and self._pages_needed(job) > self.shards[0].pages.count:
            self.free_pool()  # the next one will be larger

    def clear(self) -> None:
        """Drops all jobs, and the pool."""
        self.free_pool()
        self.waiting = []
        self._unfinished = {}

    def generate(self, jobs: Iterable[Job]) -> list[list[Completion]]:
        """The completions of each job, in the jobs' order."""
        results: dict[Job, list[Completion]] = {job: [] for job in jobs}
        for job in results:
            self.submit(job)
        while self.busy:
            results.update(self.advance())
        return list(results.values())

    def count_flops(self, job: Job, completions: Sequence[Completion], tally: Tally) -> None:
        """Counts a job's prompt once, and each sampled token. A later turn reads only what is new.

        What the prefix cache saves, or a preemption repeats, is left out, so the count is the same on any device.
        """
        read = max(len(job.prompt) - (job.after.tokens if job.after else 0), 0)
        written = sum(len(completion.tokens) for completion in completions)
        tally.add("flops/sampling", self.engine.model.spec.forward_flops(read + written))

    def text_of(
        self, completion: Completion, decode: Callable[[Sequence[int]], str], stops: StopStrings | None = None
    ) -> str:
        """The text, without whatever stopped it. `stops` are its job's own, if it had any."""
        text = decode(completion.written)
        stops = stops or self.stop_strings
        return stops.trim(text) if stops else text

    def stop_string_of(
        self, completion: Completion, decode: Callable[[Sequence[int]], str], stops: StopStrings | None = None
    ) -> str:
        """The stop string that ended it, if one did."""
        stops = stops or self.stop_strings
        return stops.first_in(decode(completion.tokens)) if stops and completion.ends_in_stop_string else ""

    def advance(self) -> list[tuple[Job, list[Completion]]]:
        """Fills free slots, decodes one chunk, and returns the jobs that it completed."""
        if not self.shards:
            self._allocate_pool()
        for shard in self.shards:
            set_aside = shard.grow()
            self._wait(set_aside)
            self.tally.add("sampler/set_aside", len(set_aside))
        self._admit()
        self.tally.average("sampler/short_of_pages", bool(self.out_of_pages))
        self._prefill()
        self._decode()
        done = [job for job, unfinished in self._unfinished.items() if not unfinished.open_rows]
        return [(job, self._unfinished.pop(job).completions) for job in done]

    def _pages_needed(self, job: Job) -> int:
        return buckets.ceil_div(len(job.prompt) + max(job.limits), self.paging.page_tokens) + 1

    def _wait(self, rows: Iterable[Continuation]) -> None:
        for row in rows:
            heapq.heappush(self.waiting, row)

    def _allocate_pool(self) -> None:
        paging = self.paging
        pages = max(paging.pages, *map(self._pages_needed, self._unfinished))
        self.engine.allocate(pages, paging.page_tokens, paging.slots)
        self.shards = [self._empty_shard(pages) for _ in range(paging.shards)]

    def _empty_shard(self, pages: int) -> Shard:
        sizes = pages, self.paging.page_tokens, self.engine.rule.chunk
        return RecurrentShard(*sizes, self.paging.slots) if self.engine.model.spec.recurrences else Shard(*sizes)

    def _admit(self) -> None:
        """Starts waiting rows, oldest first, until one finds no room."""
        self.out_of_pages = []
        earliest_step = min(job.step for job in self._unfinished)
        while self.waiting:
            row = self.waiting[0]
            candidates = self._shards_with_a_slot(row, earliest_step)
            shard = next((shard for shard in candidates if shard.has_room(row)), None)
            if shard is None:
                self.out_of_pages = candidates
                return
            heapq.heappop(self.waiting)
            reused = shard.admit(row)
            self._homes[row.job.bare] = shard
            self.tally.add("sampler/reused_tokens", reused)
            self.tally.add("sampler/prefilled_tokens", row.cached - reused)

    def _shards_with_a_slot(self, row: Continuation, earliest_step: int) -> list[Shard]:
        """First the one where its prompt's pages are, and then the emptiest."""
        spare = self.paging.slots // SPARE_SHARE
        slots = self.paging.slots - spare if row.job.step > earliest_step else self.paging.slots
        wanted = 1
        if len(self.shards) > 1 and row.is_first_of_group and row.is_new:
            wanted = max(min(row.job.count, spare), 1)  # a group waits for a shard that has slots for all of it
        home = self.shards[row.job.after.shard] if row.job.after else self._homes.get(row.job.bare)
        free = [shard for shard in self.shards if len(shard.rows) + wanted <= slots]
        return sorted(free, key=lambda shard: (shard is not home, -shard.pages.available))

    def _prefill(self) -> None:
        most_pages = max(len(shard.prefills) for shard in self.shards)
        dispatched = []
        for start in range(0, most_pages, self.paging.prefill_pages):
            width = self.paging.prefill_width(most_pages - start)
            pages = [shard.prefills[start : start + width] for shard in self.shards]
            prefills = inputs.prefills_of(self.paging, width, pages, self.engine.model.spec.route_shape)
            dispatched.append((pages, self.engine.prefill(prefills)))

        most_copies = max(len(shard.copies) for shard in self.shards)
        for start in range(0, most_copies, inputs.COPIES_AT_ONCE):
            copies = [shard.copies[start : start + inputs.COPIES_AT_ONCE] for shard in self.shards]
            self.engine.copy(*inputs.copies_of(copies))

        if self.keeps_routes:
            self._note_routes(dispatched)
        for shard in self.shards:
            shard.prefilled()

    def _note_routes(self, dispatched: Sequence[tuple[list[list[Prefill]], Routes]]) -> None:
        for pages_by_shard, routes_BNUR in dispatched:
            for shard, pages, routes_NUR in zip(self.shards, pages_by_shard, np.asarray(routes_BNUR), strict=True):
                for page, routes_UR in zip(pages, routes_NUR, strict=False):
                    shard.routes[page.table[page.start // self.paging.page_tokens]] = routes_UR.copy()
        for shard in self.shards:
            shard.complete_routes()

    def _decode(self) -> None:
        rows_by_shard = [shard.rows for shard in self.shards]
        width = self.paging.decode_width(max(map(len, rows_by_shard)))
        slots = inputs.slots_of(self.paging, width, rows_by_shard)
        gained_BS, chosen_CBS, routes_CBSR = self.engine.decode(slots, self.keeps_routes)
        steps = int(gained_BS.max())
        self.tally.average("sampler/live_share", gained_BS.mean() / steps, steps * gained_BS.size)
        for number, shard in enumerate(self.shards):
            self.tally.average("sampler/pool_share", 1 - shard.pages.available / shard.pages.count, steps)
            chosen_SC = Choice(*(x_CBS[:, number, : len(shard.rows)].T.tolist() for x_CBS in chosen_CBS))
            routes_CSR = routes_CBSR[:, number] if self.keeps_routes else None
            self._take_in(shard, gained_BS[number].tolist(), chosen_SC, routes_CSR)

    def _take_in(self, shard: Shard, gained_S: list[int], chosen_SC: Choice, routes_CSR: np.ndarray | None) -> None:
        """Adds a chunk to the shard's rows, and lets go of those that have ended."""
        for slot, row in enumerate(shard.rows):
            row.entry = slot  # decoding has moved its state there
            tokens = chosen_SC.token[slot][: gained_S[slot]]
            kept = self._extend(row, tokens, chosen_SC.log_prob[slot], chosen_SC.entropy[slot])
            if routes_CSR is not None:
                row.routes.append(routes_CSR[:kept, slot].copy())
            if row.is_done:
                self._let_go(shard, row)
        shard.rows = [row for row in shard.rows if row.pages]

    def _let_go(self, shard: Shard, row: Continuation) -> None:
        shard.keep_text(row)
        completion = row.completion
        completion.routes = row.routes_so_far()
        if row.job.is_turn:
            place = self.shards.index(shard), row.age.job
            completion.bookmark = Bookmark(*place, row.cached + 1, completion.routes, self._weight_step)
        shard.release(row)
        self._unfinished[row.job].open_rows.remove(row.age.row)

    def _extend(self, row: Continuation, tokens: list[int], log_probs: list[float], entropies: list[float]) -> int:
        """Adds the tokens up to any stop string, and gives their number."""
        completion = row.completion
        before = len(completion.tokens)
        completion.tokens += tokens
        stops = row.job.stop_strings or self.stop_strings
        end = stops.find_end(completion.tokens, before) if stops else None
        if end:
            del completion.tokens[end:]
            completion.ends_in_stop_string = True
        kept = len(completion.tokens) - before
        completion.log_probs += log_probs[:kept]
        completion.entropies += entropies[:kept]
        completion.weight_steps += [self._weight_step] * kept
        completion.ends_in_stop_id = completion.tokens[-1] in self.engine.rule.stop_ids
        return kept
