"""The update, from groups to weights."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hintrl.records import Group, Problem, Prompt
from hintrl.rl import objective, optimizer
from hintrl.sampling.sampler import Job
from hintrl.tally import Tally
from tests.helpers import BARE, NumberPrompter, assert_trees_close, gradient, make_learner, make_sampler, rollout
from tests.models import bigram_model, chain_model, plain_log_probs, random_model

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


@pytest.mark.parametrize("aggregation", ["sequence", "token", "constant"])
def test_the_gradient_equals_that_of_grpo_written_plainly(tiny, groups, aggregation):
    """Whole sequences, no shared prompt, no skipping and no chunks."""
    model, params = tiny
    rows = [r for group in groups for r in group.rollouts]
    rewards = [np.array([r.reward for r in group.rollouts]) for group in groups]
    advantages = np.concatenate([(x - x.mean()) / (x.std(ddof=1) + 1e-4) for x in rewards])
    tokens, mask = np.zeros((len(rows), 32), np.int32), np.zeros((len(rows), 32), bool)
    for i, row in enumerate(rows):
        prompt = tokens_of(row.trained_under)
        tokens[i, : len(prompt) + len(row.tokens)] = prompt + row.tokens
        mask[i, len(prompt) : len(prompt) + len(row.tokens)] = True

    def loss(params):
        table = jax.nn.log_softmax(model.apply({"params": params}, tokens, np.ones_like(mask)))
        log_probs = jnp.take_along_axis(table[:, :-1], tokens[:, 1:, None], -1)[..., 0]
        sums = (-jnp.exp(log_probs - jax.lax.stop_gradient(log_probs)) * advantages[:, None] * mask[:, 1:]).sum(-1)
        return {
            "sequence": (sums / mask.sum(-1)).mean(),
            "token": sums.sum() / mask.sum(),
            "constant": sums.mean() / 16,
        }[aggregation]

    value, expected = jax.jit(jax.value_and_grad(loss))(params)
    grads, metrics = gradient(make_learner(*tiny, chunk=40, aggregation=aggregation), groups)
    assert_trees_close(grads, expected)
    assert metrics["loss"] == approx(float(value), abs=1e-5) and metrics["groups/trained"] == 3


@pytest.mark.parametrize("packs, rows", [(1, 2), (3, 3)])
def test_micro_batches_give_the_affinity_and_gradient_of_the_whole(tiny, groups, packs, rows):
    whole_grads, whole = gradient(make_learner(*tiny, packs=4, aggregation="token", **AAPO), groups)
    grads, split = gradient(make_learner(*tiny, packs=packs, rows=rows, aggregation="token", **AAPO), groups)
    assert 0 < whole["aapo/gate"] < 0.9
    assert split == approx(whole, abs=1e-5)
    assert_trees_close(grads, whole_grads)


@pytest.mark.parametrize("fsdp, tensor", [(8, 1), (1, 8), (2, 4)])
def test_an_update_on_eight_devices_equals_the_update_on_one(groups, fsdp, tensor):
    results = []
    for mesh in ((1, 1), (fsdp, tensor)):
        model, params = random_model(*mesh, remat=mesh != (1, 1))
        # A large epsilon keeps Adam from blowing rounding noise up to the size of a step.
        learner = make_learner(model, params, chunk=64, aggregation="token", optim={"optim.epsilon": 1e-3}, **AAPO)
        tally = Tally()
        learner.learn(groups, 1e-2, 2, tally)
        results.append((jax.device_get(learner.state), tally.values()))
    assert learner.state.adam.mu["layer_down"].addressable_shards[0].data.size * 8 == params["layer_down"].size
    assert np.abs(results[0][0].params["layer_down"] - params["layer_down"]).max() > 1e-3
    assert_trees_close(results[0][0], results[1][0])
    assert results[0][1] == approx(results[1][1], abs=1e-4)


def test_skipping_groups_without_advantage_is_exact_even_for_a_whole_mini_batch(tiny, groups):
    states = []
    for entropy_weight in (0.0, 1e-30):  # the second forbids skipping
        learner, tally = make_learner(*tiny, entropy_weight=entropy_weight, optim={"optim.epsilon": 1e-3}), Tally()
        learner.learn(groups, 1e-2, 4, tally)
        assert tally.values()["groups/trained"] == (4 if entropy_weight else 3)
        states.append(jax.device_get(learner.state))
    assert_trees_close(*states)


def test_the_rescored_gate_is_idle_in_the_first_update_and_live_in_the_second(tiny, groups):
    gates = []
    for order in ([groups[0], groups[2]], [groups[2], groups[0]]):
        tally = Tally()
        make_learner(*tiny, affinity_lambda=1.0).learn(order, 3e-3, 2, tally)
        gates.append(tally.values()["aapo/gate"])
        assert tally.values()["hints/affinity"] < 0.5
    assert gates[0] == approx(1, abs=1e-3) and gates[1] < 0.9


def test_only_hinted_groups_are_gated(tiny, groups):
    for group, gated in ((groups[0], True), (groups[2], False)):
        plain, _ = gradient(make_learner(*tiny, hinted_old_log_probs="sampler"), [group])
        grads, metrics = gradient(make_learner(*tiny, **AAPO), [group])
        assert ("aapo/gate" in metrics) == gated
        assert_trees_close(grads, jax.tree.map(lambda x, gate=metrics.get("aapo/gate", 1): gate * x, plain))  # noqa: B008


def test_sampler_policy_and_reference_agree_on_the_temperature():
    model, params = bigram_model([[2.0, 0.0]] * 2)
    prompt = Prompt(Problem("p", "0", "0"))
    group = sample_group(make_sampler(model, params, stop_ids=(0,)), prompt, [1, 0], temperature=0.5)
    learner = make_learner(model, params, temperature=0.5, kl_weight=0.1, reference=params)
    ((rows,),) = learner.prepare([group], 1)
    learner.accumulate([rows], optimizer.zero_grads(model), Tally())
    row = rows.rows[0]
    assert [*row.sampler_log_probs, *row.log_probs, *row.reference_log_probs] == approx([-0.0181] * 3, abs=1e-4)


@pytest.mark.parametrize(
    "logits, support", [(np.log([0.5, 0.3, 0.2]), None), (np.eye(12)[11] * 20, 10)], ids=["top-p", "padded vocabulary"]
)
def test_unchanged_weights_give_a_ratio_of_one(logits, support):
    model, params = bigram_model([logits] * len(logits), support)
    group = sample_group(make_sampler(model, params, top_p=0.75), Prompt(Problem("p", "0", "0")), [1, 0, 0, 0])
    _, metrics = gradient(make_learner(model, params), [group])
    assert metrics["policy/sampler_gap"] < 1e-5 and metrics["aapo/eur"] == 1


def test_the_stop_token_is_trained_when_it_is_also_the_pad_token():
    model, params = chain_model({1: 7, 7: 8, 8: 2, 2: 2}, vocab=10)
    learner = make_learner(model, params)
    ((group,),) = learner.prepare([sample_group(make_sampler(model, params), BARE, [1, 0])], 1)
    packs = learner.packer.packs(group.rows)
    assert learner.packer.tokens(packs).targets_PGT[0, 0, :3].tolist() == [7, 8, 2]
    assert learner.packer.terms(packs).mask_GT[0, 0, :5].tolist() == [1, 1, 1, 0, 0]


def test_checker_errors_take_no_part_and_masked_cut_offs_take_no_loss(tiny):
    group = Group(tuple(map(rollout, [1, "checker_error", "cut_off", 0])))
    for mask_cut_off, expected in ((False, [2 / 3, -1 / 3, -1 / 3]), (True, [2 / 3, -1 / 3])):
        ((rows,),) = make_learner(*tiny, divide_by_std=False, mask_cut_off=mask_cut_off).prepare([group], 1)
        assert [row.advantage for row in rows.rows] == approx(expected)


def test_the_gap_weight_is_the_trainers_probability_over_the_samplers_up_to_the_cap(tiny, groups):
    shift = np.log([3, 0.5])
    rows = [replace(r, log_probs=tuple(r.log_probs - shift[i % 2])) for i, r in enumerate(groups[0].rollouts)]
    learner = make_learner(*tiny, gap_weight_cap=2.0)
    ((group,),) = learner.prepare([Group(tuple(rows))], 1)
    assert [row.gap_weight.mean() for row in group.rows[:2]] == approx([2, 0.5], rel=1e-3)
    row = group.rows[0]
    np.testing.assert_allclose(row.old_log_probs, plain_log_probs(*tiny, row.prompt, row.response), atol=1e-4)

    halved = Group(tuple(replace(r, log_probs=tuple(r.log_probs - shift[1])) for r in groups[2].rollouts))
    plain, _ = gradient(make_learner(*tiny, rescore=True), [halved])
    assert_trees_close(gradient(learner, [halved])[0], jax.tree.map(lambda x: x / 2, plain))


def test_adam_equals_optax_with_clipping_and_decay(tiny):
    model, params = tiny
    learner = make_learner(*tiny, optim={"optim.weight_decay": 0.1})
    reference = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, weight_decay=0.1))
    state, expected, expected_state = learner.state, params, reference.init(params)
    for scale in (3.0, -1e-4):
        grads = jax.tree.map(lambda x, scale=scale: scale * jnp.sin(x), params)
        updates, expected_state = jax.jit(reference.update)(grads, expected_state, expected)
        expected = optax.apply_updates(expected, updates)
        state, _, _ = optimizer.apply_grads(model, learner.adam, state, grads, 1e-2)
    assert_trees_close(state.params, expected, atol=1e-6)


def test_tiny_updates_add_up_under_bfloat16_compute(groups):
    model, params = random_model(dtype="bfloat16")
    grads, metrics = gradient(make_learner(model, params), groups[2:])
    assert grads["layer_down"].dtype == np.float32 and 1e-5 < metrics["policy/sampler_gap"] < 0.1

    learner = make_learner(model, jax.tree.map(lambda x: 0 * x + 0.02, params))
    state = learner.state
    for _ in range(100):
        state, _, _ = optimizer.apply_grads(model, learner.adam, state, jax.tree.map(jnp.ones_like, params), 1e-6)
    np.testing.assert_allclose(0.02 - state.params["layer_down"], 1e-4, rtol=1e-2)


def test_a_gradient_that_is_not_finite_is_skipped_and_counted(tiny, groups):
    broken = Group(tuple(replace(r, log_probs=(np.nan,) * len(r.tokens)) for r in groups[2].rollouts))
    learner, tally = make_learner(*tiny), Tally()
    learner.learn([broken, groups[1], broken], 1e-2, 3, tally)
    assert tally.values()["optim/skipped_updates"] == learner.skipped_in_a_row == 2
    jax.tree.map(np.testing.assert_array_equal, learner.state.params, tiny[1])
    learner.learn(groups[2:], 1e-2, 1, tally)
    assert learner.skipped_in_a_row == 0 and np.isfinite(learner.state.params["embed"]).all()


def test_buffers_are_donated_and_the_update_compiles_once(groups):
    learner = make_learner(*random_model(intermediate_size=8), affinity_lambda=1.0)
    before, old_state = objective.accumulate.__wrapped__._cache_size(), learner.state
    for hinted in (0, 3, 7):
        learner.learn([groups[0]] * hinted + [groups[2]] * (8 - hinted), 1e-3, 2, Tally())
    assert objective.accumulate.__wrapped__._cache_size() - before == 1
    assert old_state.params["embed"].is_deleted() and old_state.adam.mu["embed"].is_deleted()
