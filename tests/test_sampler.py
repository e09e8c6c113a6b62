import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hintrl.sampling import programs
from hintrl.sampling.choice import choose
from hintrl.sampling.sampler import Job
from hintrl.sampling.stops import StopStrings
from tests.helpers import make_sampler
from tests.models import bigram_model, chain_model, plain_log_probs, plain_logits, random_model

JOBS = [Job([3 + i] * (1 + 2 * i), count, 16 - i, 0.8, seed=i) for i, count in enumerate([8, 3, 1, 20, 8, 2])]


def tokens_of(results):
    return [[completion.tokens for completion in completions] for completions in results]


@pytest.fixture(scope="module")
def tiny():
    return random_model()


def test_cached_decoding_equals_a_full_pass(tiny):
    results = make_sampler(*tiny, slots=16).generate(JOBS)
    assert [len(completions) for completions in results] == [job.count for job in JOBS]
    assert {completion.finished for completions in results for completion in completions} == {True, False}
    for job, completions in zip(JOBS, results, strict=True):
        for completion in completions:
            expected = plain_log_probs(*tiny, job.prompt, completion.tokens, job.temperature)
            np.testing.assert_allclose(completion.log_probs, expected, atol=1e-4)
            assert completion.finished or len(completion.tokens) == job.max_new_tokens


def test_greedy_decoding_follows_the_top_logit(tiny):
    ((completion,),) = make_sampler(*tiny, stop_ids=()).generate([Job([3, 4, 5], 1, 12, 0.0, seed=0)])
    logits = plain_logits(*tiny, [[3, 4, 5, *completion.tokens]])[0, 2:-1]
    assert completion.tokens == logits.argmax(-1).tolist()


def test_samples_do_not_depend_on_slots_chunks_order_or_mesh(tiny):
    expected = tokens_of(make_sampler(*tiny, slots=16).generate(JOBS))
    assert tokens_of(make_sampler(*tiny, slots=3, chunk_tokens=7).generate(JOBS[::-1]))[::-1] == expected
    model, params = random_model(fsdp=2, tensor=4)
    assert tokens_of(make_sampler(model.clone(layout=model.layout.for_decoding()), params).generate(JOBS)) == expected


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(range(len(JOBS))), st.integers(0, 3)), unique_by=lambda x: x[0], min_size=1))
def test_a_job_that_joins_late_gets_the_same_samples(tiny, arrivals):
    sampler, results = make_sampler(*tiny, slots=16), {}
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


def test_a_group_is_prefilled_once(tiny, monkeypatch):
    prefilled, real = [], programs.prefill
    monkeypatch.setattr(programs, "prefill", lambda *a: (prefilled.extend(filter(None, a[2].length_P)), real(*a))[1])
    make_sampler(*tiny, slots=16).generate(JOBS)
    assert prefilled == [len(job.prompt) for job in JOBS]


def test_any_stop_id_ends_the_response_and_is_kept():
    model = chain_model({3: 9, 9: 106, 106: 4, 4: 4}, vocab=108)
    ((completion,),) = make_sampler(*model, stop_ids=(1, 106)).generate([Job([3], 1, 16, 1.0, seed=0)])
    assert completion.tokens == [9, 106] and completion.finished


def test_decoding_ends_as_soon_as_every_row_has_stopped(monkeypatch):
    chunks, real = [], programs.decode_chunk
    monkeypatch.setattr(programs, "decode_chunk", lambda *a: (chunks.append(real(*a)), chunks[-1])[1])
    make_sampler(*chain_model({3: 7, 7: 2, 2: 5, 5: 5}, vocab=8), chunk_tokens=6).generate([Job([3], 8, 16, 1.0, 0)])
    assert [np.asarray(chosen.token)[:, 0].tolist() for *_, chosen in chunks] == [[7, 2, 0, 0, 0, 0]]


@pytest.mark.parametrize("chunk", [1, 2, 6])
def test_a_stop_string_is_found_across_tokens_and_chunks(chunk):
    words = {3: "so", 4: " 5\n", 5: "Q", 6: ": next", 7: " more"}
    stops = StopStrings(["\nQ:", "never"], lambda tokens: "".join(words[token] for token in tokens))
    model = chain_model({1: 3, 3: 4, 4: 5, 5: 6, 6: 7, 7: 7}, vocab=8)
    ((completion,),) = make_sampler(*model, stops, chunk_tokens=chunk).generate([Job([1], 1, 16, 1.0, seed=0)])
    assert completion.tokens == [3, 4, 5, 6] and completion.finished and len(completion.log_probs) == 4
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


def test_any_number_of_groups_needs_no_shape_beyond_the_ladder():
    sampler = make_sampler(*random_model(intermediate_size=8), slots=32)
    before = programs.decode_chunk.__wrapped__._cache_size(), programs.prefill.__wrapped__._cache_size()
    for groups in (0, 3, 7, 1, 2, 5, 6, 4):
        sampler.generate([Job([3] * (1 + seed), 8, 16, 1.0, seed) for seed in range(groups)])
    assert programs.decode_chunk.__wrapped__._cache_size() - before[0] <= 4  # 4, 8, 16 and 32 slots
    assert programs.prefill.__wrapped__._cache_size() - before[1] == 1


@pytest.mark.parametrize("head_width", [4, 128])
def test_reading_the_cache_in_blocks_equals_a_full_pass(head_width):
    """75 tokens are two blocks and a last one that overlaps."""
    model, params = random_model(head_dim=head_width, num_attention_heads=2, num_key_value_heads=1)
    sampler = make_sampler(model.clone(layout=model.layout.for_decoding()), params, stop_ids=(99,), slots=4)
    sampler.settings = dataclasses.replace(sampler.settings, max_new_tokens=75)
    for row in sampler.generate([Job([3, 4, 5], 2, 75, 1.0, 0)])[0]:
        np.testing.assert_allclose(row.log_probs, plain_log_probs(model, params, [3, 4, 5], row.tokens), atol=1e-4)


def test_slots_stay_live_with_ragged_lengths_and_every_block_of_prompts_is_read():
    """Each group has one long row, which holds its prompt's place, so all 16 places come into use."""
    model, params = random_model(intermediate_size=8)
    sampler, lengths = make_sampler(model, params, stop_ids=(), slots=32, chunk_tokens=2), [16, *[2] * 7]
    seat, most_places = sampler._seat_rows, 0

    def seat_with_lengths(run, free_slots):
        nonlocal most_places
        seat(run, free_slots)
        most_places = max(most_places, run.place + 1)
        for slot, completion in run.slots.items():
            sampler._rows.limit_S[slot] = next(
                n for n, c in zip(lengths, run.completions, strict=False) if c is completion
            )

    sampler._seat_rows = seat_with_lengths
    jobs = [Job([3 + seed % 30] * (1 + seed % 5), 8, 16, 1.0, seed) for seed in range(48)]
    results = sampler.generate(jobs)
    assert most_places == 16 and sampler.tally.values()["sampler/live_share"] > 0.75
    for job, rows in zip(jobs[:20], results, strict=False):
        assert [len(row.tokens) for row in rows] == lengths
        expected = plain_log_probs(model, params, job.prompt, rows[0].tokens)
        np.testing.assert_allclose(rows[0].log_probs, expected, atol=1e-4)
