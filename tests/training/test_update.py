"""The update, from groups to weights. test_update_properties.py holds it to a plain pass."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hintrl import HintRLError
from hintrl.model import matmul
from hintrl.records import Group, Problem, Prompt
from hintrl.sampling import engine
from hintrl.sampling.jobs import Job
from hintrl.support.tally import Tally
from hintrl.training import update as programs
from hintrl.training.optimizer import initial_state
from hintrl.training.scoring import score_buffers
from tests.helpers import (
    BARE,
    NumberPrompter,
    assert_trees_close,
    gradient,
    learn,
    make_batches,
    make_sampler,
    make_state,
    rollout,
)
from tests.models import bigram_model, chain_model, random_model

pytestmark = pytest.mark.slow

approx = pytest.approx
tokens_of = NumberPrompter().tokens


def sample_group(sampler, prompt, outcomes, seed=0, temperature=1.0):
    (completions,) = sampler.generate([Job(tokens_of(prompt), len(outcomes), 16, temperature, seed)])
    pairs = zip(outcomes, completions, strict=True)
    return Group(tuple(rollout(outcome, prompt, tokens=c.tokens, log_probs=c.log_probs) for outcome, c in pairs))


@pytest.fixture(scope="module")
def tiny():
    return random_model()


@pytest.fixture(scope="module")
def groups(tiny):
    """A hinted group trained without its hint, a group without advantage, and two ordinary ones."""
    sampler, other = make_sampler(*tiny, stop_ids=(2, 3, 4, 5)), Prompt(Problem("q", "9 8 7 6 5 4", "1"))
    return [
        sample_group(sampler, BARE.with_hint("6 7"), [1, 0, 0, 1, 0, 0, 0, 1]).trained_under(BARE),
        sample_group(sampler, BARE, [0] * 8, seed=1),
        sample_group(sampler, other, [1, 1, 1, 0, 1, 1, 1, 1], seed=2),
        sample_group(sampler, BARE, [0, 1, 0], seed=3),
    ]


AAPO = {"affinity_lambda": 1.0, "hinted_old_log_probs": "sampler"}


def test_an_update_on_eight_devices_equals_the_update_on_one(groups):
    results = []
    for mesh in ((1, 1), (2, 4)):
        model, params = random_model(*mesh, remat=mesh != (1, 1))
        # A large epsilon keeps Adam from blowing rounding noise up to the size of a step.
        state, metrics = learn(make_state(model, params, optim={"optim.epsilon": 1e-3}, **AAPO), groups, 2, 1e-2)
        del metrics["update/real_share"]
        results.append((jax.device_get((state.params, state.optimizer_state)), metrics))
    assert state.optimizer_state[0].mu["layer_down"].addressable_shards[0].data.size * 8 == params["layer_down"].size
    assert np.abs(state.params["layer_down"] - params["layer_down"]).max() > 1e-3
    assert_trees_close(results[0][0], results[1][0])
    assert results[0][1] == approx(results[1][1], abs=1e-4)


def test_skipping_groups_without_advantage_is_exact_even_for_a_whole_batch(tiny, groups):
    states = []
    for entropy_weight in (0.0, 1e-30):  # the second forbids skipping
        state = make_state(*tiny, entropy_weight=entropy_weight, optim={"optim.epsilon": 1e-3})
        state, metrics = learn(state, groups, 4, 1e-2)
        assert metrics["groups/trained"] == (4 if entropy_weight else 3)
        states.append(jax.device_get((state.params, state.optimizer_state)))
    assert_trees_close(*states)


def test_the_rescored_gate_is_idle_in_the_first_update_and_live_in_the_second(tiny, groups):
    gates = []
    for order in ([groups[0], groups[2]], [groups[2], groups[0]]):
        _, metrics = learn(make_state(*tiny, affinity_lambda=1.0), order, 2, 3e-3)
        gates.append(metrics["aapo/gate"])
        assert metrics["hints/affinity"] < 0.5
    assert gates[0] == approx(1, abs=1e-3)
    assert gates[1] < 0.9


def test_sampler_policy_and_reference_agree_on_the_temperature():
    model, params = bigram_model([[2.0, 0.0]] * 2)
    group = sample_group(make_sampler(model, params, stop_ids=(0,)), Prompt(Problem("p", "0", "0")), [1, 0], 0, 0.5)
    state = make_state(model, params, temperature=0.5, kl_weight=0.1, initial=params)
    (batch,) = make_batches(state, [group])
    trained = score_buffers(state.rule.policy, params, batch.passes[0], False, None, False)[0].log_probs[0, 0]
    found = batch.groups.sampler_log_probs_GT[0, 0, 0], trained, batch.groups.reference_log_probs_GT[0, 0, 0]
    assert [*map(float, found)] == approx([-0.0181] * 3, abs=1e-4)


@pytest.mark.parametrize(
    "logits, support", [(np.log([0.5, 0.3, 0.2]), None), (np.eye(12)[11] * 20, 10)], ids=["top-p", "padded vocabulary"]
)
def test_unchanged_weights_give_a_ratio_of_one(logits, support):
    model, params = bigram_model([logits] * len(logits), support)
    group = sample_group(make_sampler(model, params, top_p=0.75), Prompt(Problem("p", "0", "0")), [1, 0, 0, 0])
    _, metrics = gradient(model, params, [group])
    assert metrics["policy/sampler_gap"] < 1e-5
    assert metrics["aapo/eur"] == 1


def test_the_stop_token_is_trained_when_it_is_also_the_pad_token():
    model, params = chain_model({1: 7, 7: 8, 8: 2, 2: 2}, vocab=10)
    (batch,) = make_batches(make_state(model, params), [sample_group(make_sampler(model, params), BARE, [1, 0])])
    assert batch.passes[0].targets_BT[0, :3].tolist() == [7, 8, 2]
    assert batch.groups.mask_GT[0, 0, :5].tolist() == [1, 1, 1, 0, 0]


def test_advantages_by_token_are_refused_where_they_cannot_be_honoured(tiny):
    with pytest.raises(HintRLError, match=r"each of the rollout's 2 tokens. It got 3"):
        rollout(1).with_advantages([1, 2, 3])
    state = make_state(*tiny, token_loss="tests.training.test_update_properties:across_rows")
    with pytest.raises(HintRLError, match="one advantage a rollout"):
        make_batches(state, [Group((rollout(1).with_advantages([1, 2]), rollout(0)))])


@pytest.mark.parametrize("sampler, loss", [(0.4, -1.375), (0.08, -2.2)])
def test_a_stale_token_takes_the_decoupled_loss(sampler, loss):
    """The old probability is 0.5 and the new one 0.55. The weight, old over the sampler's, is capped at 2."""
    old, new = (make_state(*bigram_model([np.log([p, 1 - p])] * 2)) for p in (0.5, 0.55))
    row = rollout(1, Prompt(Problem("p", "0", "0")), tokens=[0], log_probs=[np.log(sampler)]).with_advantages(1)
    tally, groups = Tally(), [Group((replace(row, weight_steps=(6,)),))] * 2
    _, second = make_batches(old, groups, 2, tally=tally, step=7)
    assert float(programs.update(new, second)[1]["loss"].total) == approx(loss, abs=1e-4)
    assert tally.values()["policy/staleness"] == 1


def test_adam_equals_optax_with_clipping_and_decay(tiny):
    state, expected = make_state(*tiny, optim={"optim.weight_decay": 0.1}), tiny[1]
    reference = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, weight_decay=0.1))
    ours, expected_state = (state.params, state.optimizer_state), reference.init(expected)
    for scale in (3.0, -1e-4):
        grads = jax.tree.map(lambda x, scale=scale: scale * jnp.sin(x), tiny[1])
        updates, expected_state = jax.jit(reference.update)(grads, expected_state, expected)
        expected = optax.apply_updates(expected, updates)
        *ours, _ = programs.apply_gradient(state.rule.optimizer, *ours, grads, 1e-2)
    assert_trees_close(ours[0], expected, atol=1e-6)


def adafactor(learning_rate):
    return optax.adafactor(learning_rate, min_dim_size_to_factor=8)


@pytest.mark.parametrize("function", [optax.contrib.muon, adafactor])
def test_a_users_optimiser_gets_each_layers_own_matrix_and_a_sharded_state(function):
    model, params = random_model(2, 4)
    state = make_state(model, params, function=function, optim={"optim.max_grad_norm": 0})
    grads, optimizer = jax.tree.map(lambda x: jnp.sin(50 * x), params), state.rule.optimizer
    new, moments, _ = programs.apply_gradient(optimizer, state.params, state.optimizer_state, grads, 0.1)

    def second_qkv(tree):
        return {"w": np.asarray(tree["layer_qkv"])[1].reshape(-1, 32)}

    plain, before = function(0.1), second_qkv(params)
    changes, _ = jax.jit(plain.update)(second_qkv(grads), plain.init(before), before)
    assert_trees_close(second_qkv(new), optax.apply_updates(before, changes), atol=1e-4)
    matrices = [leaf for leaf in jax.tree.leaves(moments) if leaf.ndim == 2]
    assert all(leaf.addressable_shards[0].data.size * 8 == leaf.size for leaf in matrices)
    assert bool(matrices) == (function is not adafactor)


def test_an_optimiser_hook_must_return_an_optimiser(tiny):
    with pytest.raises(HintRLError, match=r"optim\.function must return an optax.GradientTransformation, not tuple"):
        initial_state(replace(make_state(*tiny).rule.optimizer, function=lambda _: ()), tiny[1])


def test_tiny_updates_add_up_under_bfloat16_compute(tiny, groups):
    model, params = random_model(dtype="bfloat16")
    (grads, metrics), (exact, _) = gradient(model, params, groups[2:]), gradient(*tiny, groups[2:])
    assert 1e-5 < metrics["policy/sampler_gap"] < 0.1
    assert optax.tree.norm(optax.tree.sub(grads, exact)) < 0.1 * optax.tree.norm(exact)

    state = make_state(model, jax.tree.map(lambda x: 0 * x + 0.02, params))
    arrays = state.params, state.optimizer_state
    for _ in range(100):
        *arrays, _ = programs.apply_gradient(state.rule.optimizer, *arrays, jax.tree.map(jnp.ones_like, params), 1e-6)
    np.testing.assert_allclose(0.02 - arrays[0]["layer_down"], 1e-4, rtol=1e-2)


def test_on_a_cpu_every_bfloat16_product_has_a_float32_result(groups, monkeypatch):
    """That is XLA's fast form, so it must hold in the backward pass and in decoding too."""
    model, params = random_model(dtype="bfloat16", remat=True)
    texts = []
    for module, name in ((programs, "add_gradient"), (engine, "decode_chunk")):
        program = getattr(module, name)
        jitted = program if hasattr(program, "lower") else program.__wrapped__
        monkeypatch.setattr(module, name, lambda *a, f=jitted: (texts.append(f.lower(*a).as_text()), f(*a))[1])
    gradient(model, params, groups[2:3], chunk=32)
    make_sampler(model.clone(layout=model.layout.for_decoding()), params).generate([Job([3, 4], 1, 2, 1.0, 0)])
    for text in texts:
        forms = re.findall(r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\) -> tensor<\S*x(\w+)>", text)
        assert len(forms) > 6
        assert set(forms) == {("bf16", "bf16", "f32")}


@pytest.mark.parametrize("flags, dtype", [("avx2 avx512_bf16 sse", "bfloat16"), ("avx2 avx512f", "float32")])
def test_a_cpu_takes_bfloat16_only_with_instructions_for_it(tmp_path, monkeypatch, flags, dtype):
    (tmp_path / "cpuinfo").write_text(f"processor : 0\nflags : {flags}\n")
    monkeypatch.setattr(matmul, "CPU_INFO", tmp_path / "cpuinfo")
    assert (matmul.fastest_dtype("cpu"), matmul.fastest_dtype("tpu")) == (dtype, "bfloat16")


def test_a_gradient_that_is_not_finite_changes_nothing(tiny, groups):
    broken = Group(tuple(replace(r, log_probs=(np.nan,) * len(r.tokens)) for r in groups[2].rollouts))
    state, metrics = learn(make_state(*tiny), [broken], learning_rate=1e-2)
    assert "optim/grad_norm" not in metrics
    assert metrics["metrics/not_finite"]
    assert state.optimizer_state[0].count == 0
    jax.tree.map(np.testing.assert_array_equal, state.params, tiny[1])
    state, _ = learn(state, groups[2:], learning_rate=1e-2)
    assert np.isfinite(state.params["embed"]).all()
    assert state.optimizer_state[0].count == 1


def test_buffers_are_donated_and_the_update_compiles_three_shapes_at_most(groups):
    state = first = make_state(*random_model(intermediate_size=8), affinity_lambda=1.0)
    before = programs.add_gradient._cache_size()
    for hinted, mixed in ((0, 8), (3, 5), (7, 1), (1, 0), (0, 1), (2, 1)):
        state, _ = learn(state, [groups[0]] * hinted + [groups[2]] * mixed + groups[3:] * (mixed < 2 > hinted), 2, 1e-3)
    assert 1 < programs.add_gradient._cache_size() - before <= 3
    assert first.params["embed"].is_deleted()
    assert first.optimizer_state[0].mu["embed"].is_deleted()
