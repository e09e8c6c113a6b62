"""From a simulation's counted work to seconds."""

from hintrl.costs.rates import Rates
from hintrl.costs.seconds import Seconds, Timer
from hintrl.learning.scoring import Policy
from hintrl.planning.counters import Work
from hintrl.sampling.sampler import Sampler

# What process 0 spends while the devices wait. Two are assumed, and `benchmarks/host_step.py` gives the last.
SAMPLER_CALL_SECONDS = 1e-3
SAMPLED_TOKEN_SECONDS = 1e-6
TRAINED_TOKEN_SECONDS = 0.5e-6
COPY_AND_READ = 3  # the passes of a kernel that gathers its pages: it reads them, writes the copy, and reads that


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
    """With the scoring passes, the optimiser, and the move of the new weights to the sampler."""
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
