"""An engine that counts what the devices would do, and the seconds that this work would take."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hintrl.model.spec import Params
from hintrl.planning.rates import Rates
from hintrl.planning.seconds import Seconds, Timer
from hintrl.sampling.engine import Decoded, Engine
from hintrl.sampling.inputs import Prefills, Slots
from hintrl.sampling.next_token import Choice
from hintrl.sampling.sampler import Sampler
from hintrl.support import buckets
from hintrl.training.packing import Pass, passages_of
from hintrl.training.policy import Policy

# What process 0 spends while the devices wait. Two are assumed, and `benchmarks/host_step.py` gives the last.
SAMPLER_CALL_SECONDS = 1e-3
SAMPLED_TOKEN_SECONDS = 1e-6
TRAINED_TOKEN_SECONDS = 0.5e-6
COPY_AND_READ = 3  # the passes of a kernel that gathers its pages: it reads them, writes the copy, and reads that


@dataclass
class Passes:
    """A count of passes over packed buffers."""

    by_size: Counter[int] = field(default_factory=Counter)  # how many had buffers of so many tokens
    pairs: float = 0  # of a query and a key that it sees

    @property
    def tokens(self) -> int:
        """The tokens of all passes, padding included."""
        return sum(size * count for size, count in self.by_size.items())

    def add(self, passes: Iterable[Pass]) -> None:
        for bins in passes:
            self.by_size[bins[0].size] += 1
            lengths = [(len(passage.prompt), len(passage.response)) for passage in passages_of(bins)]
            self.pairs += sum(response * (prompt + response / 2) for prompt, response in lengths) / len(bins)


@dataclass
class Work:
    """What one model's programs did. Shards move in step, so each figure is that of one shard, or of the busiest."""

    decode_steps: Counter[int] = field(default_factory=Counter)  # by the number of slots
    decode_calls: int = 0
    prefills: Counter[int] = field(default_factory=Counter)  # calls, by their tokens
    cache_read: int = 0  # tokens
    all_cache_read: int = 0  # over all shards, for the share that was needed
    all_cache_needed: int = 0
    sampled: int = 0  # over all shards
    trained: Passes = field(default_factory=Passes)
    scored: Passes = field(default_factory=Passes)
    taught: Passes = field(default_factory=Passes)  # by the guide's weights
    updates: int = 0
    steps: int = 0
    fullness: list[float] = field(default_factory=list)  # of the pool, whenever a row waited for pages


class CountingEngine(Engine):
    """An engine that only counts. Every row runs to its limit."""

    def __init__(self, real: Sampler) -> None:
        super().__init__(real.engine.model, real.engine.rule)
        self.work = Work()
        self.sampler = Sampler(self, real.paging)
        self._read_at_once = self.model.paged_kernel.tokens_read_at_once(real.paging.page_tokens)

    def use(self, params: Params) -> None:
        pass

    def allocate(self, pages: int, page_tokens: int, slots: int) -> None:
        pass

    def copy(self, source_BC: Any, target_BC: Any) -> None:
        pass

    def prefill(self, prefills: Prefills) -> None:
        self.work.prefills[prefills.pieces.bare_U[0].size] += 1

    def decode(self, slots: Slots, with_routes: bool = False) -> Decoded:
        gained_BS = np.minimum(slots.limit_BS - slots.written_BS, self.rule.chunk)
        step_C11 = np.arange(gained_BS.max())[:, None, None]
        needed_CBS = np.where(step_C11 < gained_BS, slots.position_BS + 1 + step_C11, 0)
        read_CB = (buckets.ceil_div(needed_CBS, self._read_at_once) * self._read_at_once).sum(-1)

        work = self.work
        work.decode_steps[gained_BS.shape[1]] += len(step_C11)
        work.decode_calls += 1
        work.cache_read += int(read_CB.max(-1).sum())
        work.all_cache_read += int(read_CB.sum())
        work.all_cache_needed += int(needed_CBS.sum())
        work.sampled += int(gained_BS.sum())
        work.fullness += [1 - shard.pages.available / shard.pages.count for shard in self.sampler.out_of_pages]

        # Tokens differ, as real ones do: equal responses would be scored only once.
        tokens_CBS = 1 + np.random.default_rng(work.sampled).integers(255, size=needed_CBS.shape)
        zeros_CBS = np.zeros(needed_CBS.shape, np.int32)
        return Decoded(gained_BS, Choice(tokens_CBS, zeros_CBS, zeros_CBS))


def sampling_seconds(work: Work, sampler: Sampler, rates: Rates) -> Seconds:
    model = sampler.engine.model
    timer = Timer(model, rates)
    pools_per_shard = sampler.paging.shards // model.layout.batch_shards
    copies_pages = model.paged_kernel.pages_at_once(model.spec.heads, sampler.paging.page_tokens) > 0
    total = timer.cache_reads(work.cache_read * (COPY_AND_READ if copies_pages else 1))
    for tokens, calls in work.prefills.items():
        total += calls * timer.prefill(tokens * pools_per_shard)
    for slots, steps in work.decode_steps.items():
        total += steps * timer.decode_step(slots * pools_per_shard)
    calls = work.decode_calls + work.prefills.total()
    return total + Seconds(host=calls * SAMPLER_CALL_SECONDS + work.sampled * SAMPLED_TOKEN_SECONDS)


def update_seconds(work: Work, policy: Policy, rates: Rates) -> Seconds:
    """The seconds of the updates, with the scoring passes, the optimiser, and moving the weights to the sampler."""
    timer = Timer(policy.model, rates)
    total = work.updates * timer.optimizer_step() + work.steps * timer.move()
    total += timer.attention(work.trained.pairs, trained=True) + timer.attention(work.scored.pairs, trained=False)
    for tokens, passes in work.trained.by_size.items():
        total += passes * timer.update_pass(tokens)
    for tokens, passes in work.scored.by_size.items():
        total += passes * timer.scoring_pass(tokens)
    if policy.guide:
        guide = Timer(policy.guide.model, rates)
        total += guide.attention(work.taught.pairs, trained=False)
        for tokens, passes in work.taught.by_size.items():
            total += passes * guide.scoring_pass(tokens)
    all_tokens = work.trained.tokens * policy.model.layout.batch_shards
    return total + Seconds(host=all_tokens * TRAINED_TOKEN_SECONDS)
