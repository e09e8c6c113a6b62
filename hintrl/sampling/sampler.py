"""Keeps the decode slots full from a queue of jobs. What it does depends only on the jobs and their order."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from hintrl import ladder
from hintrl.model.decoder import Decoder, Params
from hintrl.model.placement import place_for
from hintrl.sampling import programs, splice
from hintrl.sampling.programs import Cache, DecodeRule, Rows, Shape
from hintrl.sampling.stops import StopStrings
from hintrl.seeding import derive_seed
from hintrl.tally import Tally

FEWEST_SLOTS = 4
SPARE_PLACES = 4  # times the prompts that would fill the slots, since a group's last row holds its prompt's place


@dataclass(frozen=True)
class SamplerSettings:
    """The config's `rollout` section describes each field."""

    max_prompt_tokens: int
    max_new_tokens: int
    top_k: int
    top_p: float
    stop_ids: tuple[int, ...]
    slots: int
    prefill_batch: int
    chunk_tokens: int


@dataclass(frozen=True, eq=False)
class Job:
    """`count` continuations of one prompt."""

    prompt: Sequence[int]
    count: int
    max_new_tokens: int | Sequence[int]  # for all its rows, or for each
    temperature: float
    seed: int
    bare_prompt: Sequence[int] = ()  # what the hint is spliced into

    @property
    def limits(self) -> list[int]:
        return np.broadcast_to(self.max_new_tokens, self.count).tolist()


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # the stop token included
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    ends_in_stop_id: bool = False
    ends_in_stop_string: bool = False

    @property
    def finished(self) -> bool:
        """It was not cut off."""
        return self.ends_in_stop_id or self.ends_in_stop_string


@dataclass(eq=False)
class _Running:
    """A job whose prompt has a place in the pool."""

    job: Job
    place: int
    completions: list[Completion] = field(default_factory=list)  # of the rows that have started
    slots: dict[int, Completion] = field(default_factory=dict)  # those still being decoded

    @property
    def waiting(self) -> int:
        return self.job.count - len(self.completions)


class Sampler:
    """`submit` jobs at any time, and call `advance` while it is `busy`. Give it params to `use` first."""

    def __init__(self, model: Decoder, settings: SamplerSettings, stop_strings: StopStrings | None = None) -> None:
        self.model = model
        self.settings = settings
        self.params: Params = {}
        self.tally = Tally()
        self.stop_strings = stop_strings
        self.rule = DecodeRule(settings.chunk_tokens, settings.top_k, settings.top_p, settings.stop_ids)
        self._shards = model.layout.batch_shards
        self._widths = ladder.rungs(settings.slots * self._shards, FEWEST_SLOTS * self._shards, self._shards)
        self._queue: deque[Job] = deque()
        self._running: list[_Running] = []
        self._shape = Shape(0, 0, 0, 0, 0)
        self._rows = empty_rows(0)
        self._cache: Cache | None = None

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._running)

    def use(self, params: Params) -> None:
        self.params = place_for(self.model, params)

    def shapes(self, count: int) -> list[Shape]:
        """The cache's shapes, narrowest first, for jobs of `count` rows at the longest lengths."""
        seats = min(ladder.next_power_of_two(count), self._widths[-1])
        longest = Shape(0, 0, seats, self.settings.max_prompt_tokens, self.settings.max_new_tokens)
        return [self._with_width(longest, slots) for slots in self._widths]

    def submit(self, job: Job) -> None:
        self._queue.append(job)

    def clear(self) -> None:
        """Drops all jobs and frees the cache."""
        self._queue, self._running, self._cache = deque(), [], None

    def generate(self, jobs: Iterable[Job]) -> list[list[Completion]]:
        """Runs jobs to their end. The results are in the jobs' order."""
        results: dict[Job, list[Completion]] = {job: [] for job in jobs}
        self._queue.extend(results)
        while self.busy:
            results.update(self.advance())
        return list(results.values())

    def text_of(self, completion: Completion, decode: Callable[[Sequence[int]], str]) -> str:
        """Without whatever stopped it."""
        text = decode(completion.tokens[: -1 if completion.ends_in_stop_id else None])
        return self.stop_strings.trim(text) if self.stop_strings else text

    def advance(self) -> list[tuple[Job, list[Completion]]]:
        """Fills free slots, decodes one chunk, and returns the jobs that it completed."""
        cache = self._start() if self._cache is None else self._fit_width(self._cache)
        self._cache = None  # its buffers are about to be donated
        cache = self._decode(self._admit(cache))
        done = [run for run in self._running if not run.waiting and not run.slots]
        self._running = [run for run in self._running if run not in done]
        if self._running:
            self._cache = cache
        return [(run.job, run.completions) for run in done]

    def _start(self) -> Cache:
        """Picks a shape for the queue. A later job that is too long for it waits until the slots are empty."""
        jobs, settings = self._queue, self.settings
        self._shape = Shape(
            slots=0,
            prompts=0,
            seats=min(ladder.next_power_of_two(max(job.count for job in jobs)), self._widths[-1]),
            prompt_length=ladder.length_rung(max(map(_prompt_length, jobs)), settings.max_prompt_tokens),
            new_length=ladder.length_rung(max(max(job.limits) for job in jobs), settings.max_new_tokens),
        )
        self._shape = self._shape_for_demand()
        self._rows = empty_rows(self._shape.slots)
        return programs.empty_cache(self.model, self._shape)

    def _shape_for_demand(self) -> Shape:
        rows = sum(len(run.slots) + run.waiting for run in self._running)
        prompts = len(self._running)
        for job in self._queue:
            if rows >= self._widths[-1] or not self._fits(job):
                break
            rows, prompts = rows + job.count, prompts + 1
        shapes = [self._with_width(self._shape, slots) for slots in self._widths]
        return next((shape for shape in shapes if shape.slots >= rows and shape.prompts >= prompts), shapes[-1])

    def _with_width(self, shape: Shape, slots: int) -> Shape:
        places = min(slots, ladder.round_up(SPARE_PLACES * -(-slots // shape.seats), self._shards))
        return replace(shape, slots=slots, prompts=places)

    def _fits(self, job: Job) -> bool:
        return _prompt_length(job) <= self._shape.prompt_length and max(job.limits) <= self._shape.new_length

    def _fit_width(self, cache: Cache) -> Cache:
        """Moves the live rows into a narrower or wider cache when demand has changed."""
        shape = self._shape_for_demand()
        if shape == self._shape:
            return cache
        slot_order, prompt_order = np.zeros(shape.slots, np.int32), np.zeros(shape.prompts, np.int32)
        rows, filled = empty_rows(shape.slots), 0
        for place, run in enumerate(self._running):
            old, new = list(run.slots), range(filled, filled + len(run.slots))
            slot_order[new], prompt_order[place] = old, run.place
            for column, old_column in zip(rows, self._rows, strict=True):
                column[new] = old_column[old]
            rows.seat_S[new] += (place - run.place) * shape.seats
            run.place, run.slots, filled = place, dict(zip(new, run.slots.values(), strict=True)), new.stop
        self._shape, self._rows = shape, rows
        return programs.resize(self.model, cache, slot_order, prompt_order)

    def _admit(self, cache: Cache) -> Cache:
        free_slots = deque(np.flatnonzero(~self._rows.live_S).tolist())
        free_places = deque(sorted(set(range(self._shape.prompts)) - {run.place for run in self._running}))
        for run in self._running:
            self._seat_rows(run, free_slots)
        admitted: list[_Running] = []
        while self._queue and free_slots and free_places and self._fits(self._queue[0]):
            admitted.append(_Running(self._queue.popleft(), free_places.popleft()))
            self._seat_rows(admitted[-1], free_slots)
        self._running += admitted

        pool, size = cache.prompts, self.settings.prefill_batch * self._shards
        for start in range(0, len(admitted), size):
            batch = admitted[start : start + size]
            pairs = [(run.job.bare_prompt or run.job.prompt, run.job.prompt) for run in batch]
            new = programs.prefill(self.model, self.params, splice.cut(pairs, size, self._shape.prompt_length))
            places = [run.place for run in batch] + [self._shape.prompts] * (size - len(batch))
            pool = programs.insert(self.model, pool, new, np.array(places, np.int32))
        return cache._replace(prompts=pool)

    def _seat_rows(self, run: _Running, free_slots: deque[int]) -> None:
        rows, job, seats = self._rows, run.job, self._shape.seats
        taken = {rows.seat_S[slot] for slot in run.slots}
        for seat in range(run.place * seats, (run.place + 1) * seats):
            if run.waiting and free_slots and seat not in taken:
                slot = free_slots.popleft()
                rows.live_S[slot], rows.seat_S[slot], rows.length_S[slot] = True, seat, 0
                rows.limit_S[slot], rows.temperature_S[slot] = job.limits[len(run.completions)], job.temperature
                rows.key_S2[slot] = divmod(derive_seed(job.seed, len(run.completions)), 2**32)
                run.slots[slot] = Completion()
                run.completions.append(run.slots[slot])

    def _decode(self, cache: Cache) -> Cache:
        own, rows, chosen = programs.decode_chunk(
            self.model, self.rule, self._shape.seats, self.params, cache.prompts, cache.own, self._rows
        )
        rows, chosen = jax.device_get((rows, chosen))
        gained_S = rows.length_S - self._rows.length_S
        self.tally.average("sampler/live_share", gained_S.mean() / gained_S.max(), int(gained_S.max()) * len(gained_S))
        self._rows = Rows(*(np.array(column) for column in rows))
        tokens, log_probs, entropies = (column.T.tolist() for column in chosen)
        for run in self._running:
            for slot, completion in list(run.slots.items()):
                before = len(completion.tokens)
                count = rows.length_S[slot] - before
                completion.tokens += tokens[slot][:count]
                completion.log_probs += log_probs[slot][:count]
                completion.entropies += entropies[slot][:count]
                if self.stop_strings and (end := self.stop_strings.find_end(completion.tokens, before)):
                    del completion.tokens[end:], completion.log_probs[end:], completion.entropies[end:]
                    completion.ends_in_stop_string, self._rows.live_S[slot] = True, False
                completion.ends_in_stop_id = completion.tokens[-1] in self.rule.stop_ids
                if not self._rows.live_S[slot]:
                    del run.slots[slot]
        return cache._replace(own=own)


def _prompt_length(job: Job) -> int:
    return max(len(job.prompt), len(job.bare_prompt))


def empty_rows(slots: int) -> Rows:
    seat, length, limit, token = np.zeros((4, slots), np.int32)
    return Rows(
        np.zeros(slots, bool), seat, length, limit, token, np.ones(slots, np.float32), np.zeros((slots, 2), np.uint32)
    )
