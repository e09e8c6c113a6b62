import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hintrl
from benchmarks.packing import pack_update
from hintrl.config import recipes
from hintrl.model.attention.plain import PlainPacked
from hintrl.model.attention.tpu import Splash
from hintrl.records import Passage
from hintrl.training import packing
from hintrl.training.packing import NO_CELL, Packer, lay_out, passages_of
from hintrl.training.policy import Policy
from hintrl.training.scoring import score
from tests.models import plain_log_probs, random_model

groups = st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(1, 90), min_size=1, max_size=8)), max_size=12)


@given(groups, st.integers(1, 4), st.integers(8, 400))
def test_every_response_is_packed_once_and_sees_just_its_prompt_and_its_past(groups, shards, size):
    entries = [
        Passage(tuple(range(100 * p, 100 * p + prompt)), tuple(range(-length, 0)), 1000 * p + 100 * g)
        for p, (prompt, lengths) in enumerate(groups)
        for g, length in enumerate(lengths)
    ]
    packer = Packer(shards, size, 120)
    passes = packer.pack(entries)
    assert sorted(entry for loads in passes for entry in passages_of(loads)) == sorted(entries)
    assert {load.size for loads in passes for load in loads} <= set(packer.sizes)
    assert len(packer.sizes) <= 3
    for loads in passes:
        buffers = lay_out(loads)
        for shard, load in enumerate(loads):
            (tokens, positions, sight, *_), targets, cells, *_ = jax.tree.map(lambda x, shard=shard: x[shard], buffers)
            assert np.diff(cells == NO_CELL).sum() <= 1
            assert (cells[0] != NO_CELL) == bool(load.used)
            for prompt, response, cell, *_ in passages_of([load]):
                (last,) = np.flatnonzero(cells == cell + len(response) - 1)
                seen = np.flatnonzero(sight._make(x[last] for x in sight).sees(last, np.arange(load.size)))
                assert sorted(zip(positions[seen], tokens[seen], strict=True)) == [*enumerate(prompt + response[:-1])]
                assert targets[last] == response[-1]


def test_ten_times_the_groups_take_about_ten_times_the_tries(monkeypatch):
    def tries(groups):
        rng, seen = np.random.default_rng(0), []
        entries = [Passage((p,) * 15, (0,) * n, 0) for p in range(groups) for n in rng.integers(5, 200, 8)]
        with monkeypatch.context() as patch:
            fill = packing._fill
            patch.setattr(packing, "_fill", lambda loads, some: (seen.append(len(some)), fill(loads, some))[1])
            Packer(2, 800, 215).pack(entries)
        return sum(seen)

    assert tries(400) < 13 * tries(40)


def test_shards_get_equal_work_in_the_last_pass_too():
    entries = [Passage((p,) * 10, (0,) * 50, 0) for p in range(8) for _ in range(4)]
    (loads,) = Packer(4, 4096, 100).pack(entries)
    assert [(load.size, load.used) for load in loads] == [(1024, 2 * (9 + 200))] * 4


@pytest.mark.parametrize("name", [name for name in recipes() if hintrl.load_config(name).tpu not in ("", "v5e-1")])
def test_padding_is_little_more_than_the_last_pass_leaves_on_every_pod_recipe(name):
    """Over 32 shards an update is under two buffers long, so its last one counts for much. Over 64 it is one."""
    config = hintrl.load_config(name)
    real, computed = np.sum([pack_update(config, seed) for seed in range(2)], axis=0)
    assert real / computed >= {"32": 0.8, "64": 0.75}.get(config.tpu.partition("-")[2], 0.9)


def test_attention_lists_just_the_blocks_that_hold_something_visible():
    entries = [Passage((p,) * 70, (0,) * length, 0) for p in range(2) for length in (5, 250, 90, 130)]
    sight = jax.tree.map(lambda x: x[0], lay_out(Packer(1, 1152, 400).pack(entries)[0]).inputs.places)
    at, (_, pairs) = np.arange(1152), PlainPacked().plan(sight, 0)
    visible = sight._make(x[:, None] for x in sight).sees(at[:, None], at).reshape(18, 64, 18, 64).any((1, 3))
    listed = np.stack([pairs.query.ravel(), pairs.key.ravel()], axis=1)[: pairs.length]
    assert listed.tolist() == np.argwhere(visible).tolist()
    assert pairs.length < 18 * 18 / 3


@pytest.mark.parametrize("kernel", [PlainPacked(), Splash(block=128, interpret=True)], ids=str)
def test_scoring_equals_whole_sequences_over_many_blocks(kernel):
    model, params = random_model(fsdp=2, tensor=2)
    rng = np.random.default_rng(0)
    prompts = [tuple(rng.integers(40, size=n).tolist()) for n in (1, 70, 140)]
    pairs = [(prompt, tuple(rng.integers(40, size=n).tolist())) for prompt in prompts for n in (0, 1, 45, 100)]
    scored = score(Policy(model.clone(packed_kernel=kernel), 1.0, 100), Packer(2, 384, 250, kernel), params, pairs)
    for (prompt, response), log_probs in zip(pairs, scored, strict=True):
        np.testing.assert_allclose(log_probs, plain_log_probs(model, params, prompt, response), atol=1e-4)
