import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hintrl.planning import memory, phases
from hintrl.sampling import engine
from hintrl.sampling.jobs import Job
from hintrl.sampling.next_token import choose
from hintrl.sampling.stops import StopStrings
from tests.helpers import make_sampler
from tests.models import bigram_model, chain_model, plain_log_probs, plain_logits, random_model

JOBS = [Job([3 + i] * (1 + 2 * i), count, 16 - i, 0.8, seed=i) for i, count in enumerate([8, 3, 1, 20, 8, 2])]


def tokens_of(results):
    return [[completion.tokens for completion in completions] for completions in results]


@pytest.fixture(scope="module")
def tiny():
    return random_model()


def assert_equal_a_full_pass(tiny, jobs, results, atol=1e-4):
    assert [len(completions) for completions in results] == [job.count for job in jobs]
    for job, completions in zip(jobs, results, strict=True):
        for completion, limit in zip(completions, job.limits, strict=True):
            expected = plain_log_probs(*tiny, job.prompt, completion.tokens, job.temperature)
            np.testing.assert_allclose(completion.log_probs, expected, atol=atol)
            assert completion.finished or len(completion.tokens) == limit


def test_paged_decoding_equals_a_full_pass(tiny):
    results = make_sampler(*tiny).generate(JOBS)
    assert {completion.finished for completions in results for completion in completions} == {True, False}
    assert_equal_a_full_pass(tiny, JOBS, results)


@pytest.mark.parametrize("fsdp, tensor", [(1, 1), (2, 4), (1, 8)], ids=["one device", "heads split", "rows split"])
def test_a_full_pool_sets_rows_aside_and_loses_nothing_on_any_mesh(tiny, fsdp, tensor):
    model, params = random_model(fsdp, tensor)
    sampler = make_sampler(model.clone(layout=model.layout.for_decoding()), params, pages=12)
    results = sampler.generate(JOBS[::-1])[::-1]
    assert sampler.tally.values()["sampler/set_aside"] > 3
    assert tokens_of(results) == tokens_of(make_sampler(*tiny).generate(JOBS))
    assert_equal_a_full_pass(tiny, JOBS, results)


def test_a_row_that_is_longer_than_the_pool_gets_a_larger_one(tiny):
    sampler, jobs = make_sampler(*tiny, stop_ids=(), pages=12), [JOBS[1], Job([5] * 30, 2, [3, 30], 1.0, 0)]
    sampler.submit(jobs[0])
    sampler.advance()
    sampler.submit(jobs[1])
    results = {}
    while sampler.busy:
        results.update(sampler.advance())
    assert_equal_a_full_pass(tiny, jobs, [results[job] for job in jobs])


def test_a_group_shares_its_prompts_pages_and_a_retry_reuses_those_before_its_hint(tiny):
    bare = list(range(3, 17))
    sampler, hinted = make_sampler(*tiny), [*bare[:9], 20, 21, 22, *bare[9:]]
    jobs, counts = [Job(bare, 8, 16, 1.0, 0), Job(hinted, 8, 16, 1.0, 1, bare)], []
    for job in jobs:
        assert_equal_a_full_pass(tiny, [job], sampler.generate([job]))
        counts.append(sampler.tally.values()["sampler/prefilled_tokens"])
    assert counts == [13, 13 + 16 - 8]  # a prompt's last token is fed, and two pages of 4 lie before the hint


def test_rows_go_on_with_new_weights_and_each_token_keeps_its_own(tiny):
    later = tiny[0], jax.tree.map(lambda x: 0.9 * x, tiny[1])
    sampler, job = make_sampler(*tiny, stop_ids=()), Job([3, 4, 5, 6, 7, 8], 8, 10, 1.0, 0)
    sampler.submit(job)
    sampler.advance()
    sampler.release()
    sampler.use(later[1], step=1)
    ((_, completions),) = sampler.advance() + sampler.advance()
    for row in completions:
        early, late = (plain_log_probs(*weights, job.prompt, row.tokens) for weights in (tiny, later))
        np.testing.assert_allclose(row.log_probs, [*early[:4], *late[4:]], atol=1e-4)
        assert row.weight_steps == [0] * 4 + [1] * 6


def test_greedy_decoding_follows_the_top_logit(tiny):
    ((completion,),) = make_sampler(*tiny, stop_ids=()).generate([Job([3, 4, 5], 1, 12, 0.0, seed=0)])
    logits = plain_logits(*tiny, [[3, 4, 5, *completion.tokens]])[0, 2:-1]
    assert completion.tokens == logits.argmax(-1).tolist()


def test_samples_do_not_depend_on_slots_chunks_pages_or_order(tiny):
    expected = tokens_of(make_sampler(*tiny).generate(JOBS))
    assert tokens_of(make_sampler(*tiny, slots=3, chunk=7, page=5).generate(JOBS[::-1]))[::-1] == expected


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(range(len(JOBS))), st.integers(0, 3)), unique_by=lambda x: x[0], min_size=1))
def test_a_job_that_joins_late_gets_the_same_samples(tiny, arrivals):
    sampler, results = make_sampler(*tiny), {}
    expected = tokens_of(sampler.generate(JOBS))
    for index, wait in arrivals:
        sampler.submit(JOBS[index])
        for _ in range(wait):
            results.update(sampler.advance() if sampler.busy else [])
    while sampler.busy:
        results.update(sampler.advance())
    assert tokens_of(results[JOBS[index]] for index, _ in arrivals) == [expected[index] for index, _ in arrivals]


def test_rows_and_seeds_differ(tiny):
    first, again, other = tokens_of(make_sampler(*tiny).generate([Job([3], 8, 16, 1.0, seed) for seed in (0, 0, 1)]))
    assert first == again != other
    assert len({tuple(row) for row in first}) > 6


def test_any_stop_id_ends_the_response_and_is_kept():
    model = chain_model({3: 9, 9: 106, 106: 4, 4: 4}, vocab=108)
    ((completion,),) = make_sampler(*model, stop_ids=(1, 106)).generate([Job([3], 1, 16, 1.0, seed=0)])
    assert completion.tokens == [9, 106]
    assert completion.finished


def test_decoding_ends_as_soon_as_every_row_has_stopped(monkeypatch):
    chunks, real = [], engine.decode_chunk
    monkeypatch.setattr(engine, "decode_chunk", lambda *a: (chunks.append(real(*a)), chunks[-1])[1])
    make_sampler(*chain_model({3: 7, 7: 2, 2: 5, 5: 5}, vocab=8), chunk=6).generate([Job([3], 8, 16, 1.0, 0)])
    assert [np.asarray(decoded.chosen_CBS.token)[:, 0, 0].tolist() for _, decoded in chunks] == [[7, 2, 0, 0, 0, 0]]


@pytest.mark.parametrize("chunk", [1, 2, 6])
def test_a_stop_string_is_found_across_tokens_and_chunks(chunk):
    words = {3: "so", 4: " 5\n", 5: "Q", 6: ": next", 7: " more"}
    stops = StopStrings(["\nQ:", "never"], lambda tokens: "".join(words[token] for token in tokens))
    model = chain_model({1: 3, 3: 4, 4: 5, 5: 6, 6: 7, 7: 7}, vocab=8)
    ((completion,),) = make_sampler(*model, stops, chunk=chunk).generate([Job([1], 1, 16, 1.0, seed=0)])
    assert completion.tokens == [3, 4, 5, 6]
    assert completion.finished
    assert len(completion.log_probs) == 4
    assert stops.trim("so 5\nQ: next") == "so 5"


def test_an_embedding_row_that_the_tokenizer_lacks_is_never_sampled():
    model, params = bigram_model(np.tile(np.eye(12)[11] * 20, (12, 1)), support=10)
    (completions,) = make_sampler(model, params, stop_ids=()).generate([Job([3], 8, 16, 1.0, seed=0)])
    assert {token for completion in completions for token in completion.tokens} == set(range(10))
    np.testing.assert_allclose(completions[0].log_probs, np.log(0.1), atol=1e-5)
    np.testing.assert_allclose(completions[0].entropies, np.log(10), atol=1e-5)


@pytest.mark.parametrize(
    "top_k, top_p, expected",
    [
        (0, 1.0, [0.15, 0.5, 0, 0.3, 0.05]),
        (2, 1.0, [0, 0.625, 0, 0.375, 0]),
        (0, 0.75, [0, 0.625, 0, 0.375, 0]),
        (0, 0.1, [0, 1, 0, 0, 0]),
        (2, 0.6, [0, 1, 0, 0, 0]),
        (9, 1.0, [0.15, 0.5, 0, 0.3, 0.05]),
    ],
)
def test_tokens_are_drawn_with_the_right_frequencies(top_k, top_p, expected):
    draws, probs = 40_000, np.array([0.15, 0.5, 1e-60, 0.3, 0.05])
    uniform = np.random.default_rng(0).random((draws, 2), np.float32)
    uniform[:2] = [[0, 0], [1 - 2**-24] * 2]
    choice = jax.jit(choose, static_argnums=(3, 4))(
        np.tile(np.log(probs), (draws, 1)), uniform, np.ones(draws), top_k, top_p
    )
    frequencies = np.bincount(choice.token, minlength=5) / draws
    np.testing.assert_allclose(frequencies, expected, atol=0.01)
    assert not frequencies[np.equal(expected, 0)].any()
    np.testing.assert_allclose(choice.log_prob, np.log(probs[choice.token]), atol=1e-5)


def test_neighbours_that_read_their_prompts_pages_together_equal_a_full_pass():
    """The second prompt's rows lie in both groups of eight slots."""
    model, params = random_model()
    jobs = [Job(list(range(3, 20)), 5, 3, 1.0, 0), Job(list(range(9, 30)), 7, 3, 1.0, 1)]
    for job, completions in zip(jobs, make_sampler(model, params, stop_ids=(), slots=16).generate(jobs), strict=True):
        for completion in completions:
            expected = plain_log_probs(model, params, job.prompt, completion.tokens)
            np.testing.assert_allclose(completion.log_probs, expected, atol=1e-4)


def test_any_number_of_groups_needs_no_shape_beyond_the_ladder():
    sampler = make_sampler(*random_model(intermediate_size=8), slots=16)
    before = engine.decode_chunk.__wrapped__._cache_size(), engine.prefill.__wrapped__._cache_size()
    for groups in (0, 3, 7, 1, 2, 5, 6, 4):
        sampler.generate([Job([3] * (1 + seed), 8, 16, 1.0, seed) for seed in range(groups)])
    assert engine.decode_chunk.__wrapped__._cache_size() - before[0] <= 2  # 8 and 16 slots
    assert engine.prefill.__wrapped__._cache_size() - before[1] <= 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tensor", [1, 4], ids=["one device", "one head on each device"])
def test_no_program_copies_the_pool(dtype, tensor):
    """Else a large pool, and so a high cap, would slow every token."""
    model, params = random_model(1, tensor, dtype=dtype)
    sampler = make_sampler(model.clone(layout=model.layout.for_decoding()), params, pages=20_000)
    pool = memory.bytes_of(memory.abstract_caches(sampler.engine.model, sampler.paging))
    for phase in phases.sampling_phases(sampler, 0):
        assert phases.compile_phase(phase)[0] < pool / 10, phase.name
