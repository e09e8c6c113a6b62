"""The pure functions, against numbers worked from their equations."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hintrl import HintRLError
from hintrl.keys import OptimSettings
from hintrl.rl import advantages, affinity, losses
from hintrl.rl.advantages import is_collapsed
from hintrl.rl.objective import group_loss
from hintrl.rl.terms import Scores, empty_terms
from hintrl.training.optimizer import learning_rate_at
from hintrl.training.policy import OutputHeads, Policy, Predictions, scores_of
from tests.helpers import loss_with
from tests.models import random_model

approx = pytest.approx
ALL = np.ones(4, bool)


def loss_of(log_probs, old, advantages, mask, entropy=0.0, reference=0.0, hinted=False, off_policy=False, **keys):
    settings, mask = loss_with(**keys), np.array(mask, bool)
    terms = jax.tree.map(lambda x: x[0], empty_terms(1, *mask.shape))._replace(
        mask_GT=mask,
        old_log_probs_GT=np.where(mask, old, 0),
        reference_log_probs_GT=np.where(mask, reference, 0),
        advantages_GT=np.reshape(advantages, (len(mask), -1)) * mask,
        weight_G=losses.row_weights(mask.sum(-1), settings.aggregation, 10),
        off_policy_G=np.full(len(mask), off_policy),
        hinted_G=np.full(len(mask), hinted),
    )
    loss = jax.value_and_grad(lambda x: group_loss(settings, Scores(x, entropy), terms)[0])
    return loss(jnp.array(log_probs, jnp.float32))


def test_advantages_use_the_sample_deviation():
    rewards = np.array([1.0, 0, 0, 0])
    assert advantages.standardised(rewards, ALL).tolist() == approx([0.75 / 0.5001] + [-0.25 / 0.5001] * 3)
    assert advantages.centred(rewards, ALL).tolist() == [0.75, -0.25, -0.25, -0.25]


@given(st.sampled_from([0.2, 0.1, 1 / 3, 1e6 + 0.1]), st.lists(st.booleans(), min_size=8, max_size=8))
def test_equal_rewards_give_advantages_of_exactly_zero(reward, valid):
    assert not advantages.standardised(np.where(valid, reward, np.nan), np.array(valid)).any()


def test_a_row_without_a_verdict_is_left_out_of_the_advantages():
    assert advantages.centred(np.array([9.0, 1, 0, 5]), np.array([0, 1, 1, 0], bool)).tolist() == [0, 0.5, -0.5, 0]


def test_collapse_is_judged_on_the_counted_rollouts():
    correct = np.array([[0, 0], [0, 1], [0, 1], [0, 0], [0, 0], [0, 0]], bool)
    counted = np.array([[1, 1], [1, 1], [1, 0], [0, 0], [1, 1], [1, 1]], bool)
    cut_off = np.array([[0, 0], [0, 0], [0, 0], [0, 0], [1, 1], [1, 0]], bool)
    assert is_collapsed(correct, counted, cut_off, False).tolist() == [1, 0, 1, 0, 1, 1]
    assert is_collapsed(correct, counted, cut_off, True).tolist() == [1, 0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    "ratio, advantage, loss, slope",
    [(1.25, 1, -1.25, -1.25), (1.5, 1, -1.28, 0), (0.5, 1, -0.5, -0.5), (0.5, -1, 0.8, 0), (1.5, -1, 1.5, 1.5)],
)
def test_the_clip(ratio, advantage, loss, slope):
    value, grad = loss_of([[math.log(ratio)]], [[0]], [advantage], [[1]], clip_high=0.28)
    assert (value, grad.item()) == approx((loss, slope))


def test_gspo_has_one_ratio_for_a_sequence():
    value, grad = loss_of([[0.3, -0.1, 7]], [[0, 0, 0]], [2], [[1, 1, 0]], ratio="sequence")
    assert value == approx(-2 * math.exp(0.1))
    assert grad[0].tolist() == approx([-math.exp(0.1), -math.exp(0.1), 0])


def test_masked_tokens_add_nothing_even_when_their_ratio_overflows():
    value, grad = loss_of([[0] * 8], [[0, 0] + [-1e4] * 6], [-1], [[1, 1] + [0] * 6])
    assert value == approx(1)
    assert grad[0].tolist() == [0.5, 0.5] + [0] * 6
    value, grad = loss_of([[0] * 8], [[-1e4] * 8], [-1], [[0] * 8], reference=1e4, kl_weight=1.0)
    assert value == 0
    assert not grad.any()


@pytest.mark.parametrize("aggregation, expected", [("token", 0.25), ("sequence", 0.5), ("constant", 0.05)])
def test_aggregation_of_a_short_row_of_loss_1_and_a_long_row_of_loss_0(aggregation, expected):
    zeros = np.zeros((2, 3))
    assert loss_of(zeros, zeros, [-1, 0], [[1, 0, 0], [1, 1, 1]], aggregation=aggregation)[0] == approx(expected)


def test_the_kl_and_entropy_terms():
    value, _ = loss_of([[-1]], [[-1]], [0], [[1]], entropy=3.0, reference=-0.5, kl_weight=2.0, entropy_weight=0.1)
    assert value == approx(2 * (math.exp(0.5) - 0.5 - 1) - 0.3, abs=1e-6)


def test_affinity_of_a_worked_group():
    log_ratio, mask = np.array([[0.1, 0.5], [-0.2, 9.0]]), np.array([[1, 1], [1, 0]], bool)
    eur, uc, value = affinity.measure_affinity(log_ratio, np.array([[2.0], [-1.0]]), mask)
    # Inside: 0.1 of weight 2 and -0.2 of weight 1, out of a weight of 5. Their weighted mean is 0.
    assert (eur, uc) == approx((0.6, math.sqrt(0.02)))
    assert value == approx(0.6 * math.exp(-math.sqrt(0.02) / (math.log(1.2) / 2)))


@pytest.mark.parametrize("log_ratio, advantage", [(0.0, 0.0), (1.0, 1.0)])
def test_affinity_is_zero_without_weight_or_with_no_token_inside(log_ratio, advantage):
    assert affinity.measure_affinity(np.full((2, 2), log_ratio), np.full((2, 2), advantage), np.ones((2, 2), bool)) == (
        0,
        0,
        0,
    )


def test_aapo_scales_the_whole_loss_and_passes_no_gradient():
    group = [[0.1, 0.5], [-0.2, 0.0]], np.zeros((2, 2)), [2, -1], [[1, 1], [1, 0]]
    plain, plain_grad = loss_of(*group, kl_weight=0.5)
    gated, gated_grad = loss_of(*group, kl_weight=0.5, hinted=True, affinity_lambda=2.0)
    gate = (0.6 * math.exp(-math.sqrt(0.02) / (math.log(1.2) / 2))) ** 2
    assert gated == approx(gate * float(plain), rel=1e-4)
    np.testing.assert_allclose(gated_grad, gate * plain_grad, rtol=1e-4)


def test_each_token_may_have_its_own_advantage():
    value, grad = loss_of([[0, math.log(1.5), 0]], [[0, 0, 0]], [[1, 2, -3]], [[1, 1, 1]])
    assert value == approx(-(1 + 1.2 * 2 - 3) / 3)
    assert grad[0].tolist() == approx([-1 / 3, 0, 1])


def total(*arrays):
    return arrays[0].sum()


def first_row(*arrays):
    return arrays[0][0]


@pytest.mark.parametrize(
    "hook, function, message",
    [
        ("token_loss", "total", r"loss.token_loss \(total\) returned one scalar. It must return a loss for each token"),
        ("token_loss", "first_row", r"loss.token_loss \(first_row\) returned the shape \[3000\]"),
        ("advantage", "total", r"loss.advantage \(total\) returned one scalar"),
        ("gate", "first_row", r"loss.gate \(first_row\) .* must return one number"),
    ],
)
def test_a_hook_that_would_be_broadcast_is_refused_by_name(hook, function, message):
    with pytest.raises(HintRLError, match=message):
        loss_with(**{hook: f"{__name__}:{function}", "affinity_lambda": 1.0})


def test_chunks_past_the_responses_are_skipped_and_the_gradient_never_holds_all_the_logits():
    policy = Policy(random_model(vocab_size=4096)[0], 1.0, logit_chunk=64)

    def log_probs(hidden, head, needed):
        predictions = Predictions(hidden, jnp.zeros(hidden.shape[:2], int), None, None)
        return scores_of(policy, False, OutputHeads(head, None), predictions, needed).log_probs

    arrays = jnp.zeros((1, 4096, 8)), jnp.zeros((4096, 8)), 130
    assert (jax.jit(log_probs)(*arrays)[0] < 0).tolist() == [True] * 192 + [False] * (4096 - 192)
    compiled = jax.jit(jax.grad(lambda *x: log_probs(*x).sum(), (0, 1))).lower(*arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 4096 * 4 / 8


def test_the_heads_gradient_is_summed_over_chunks_in_float32():
    """Each of 1,024 chunks adds 3/4 to the target's row. A sum in bfloat16 would stop growing at 256."""
    policy = Policy(random_model(vocab_size=4, dtype="bfloat16")[0], 1.0, logit_chunk=1)
    predictions = Predictions(jnp.ones((1, 1024, 2), jnp.bfloat16), jnp.zeros((1, 1024), int), None, None)

    def total(head):
        return scores_of(policy, False, OutputHeads(head, None), predictions, 1024).log_probs.sum()

    assert jax.grad(total)(jnp.zeros((4, 2), jnp.bfloat16))[:, 0].tolist() == [768, -256, -256, -256]


def test_the_warm_up_peaks_at_its_share_of_the_steps():
    rates = [learning_rate_at(OptimSettings(1e-6, 0.1), step, 500) for step in (1, 25, 49, 50, 500)]
    assert rates == approx([2e-8, 5e-7, 9.8e-7, 1e-6, 1e-6])


def test_the_decays_are_optaxs():
    references = {"cosine": optax.cosine_decay_schedule(2.0, 16, 0.1), "linear": optax.linear_schedule(2.0, 0.2, 16)}
    for decay, reference in references.items():
        rates = [learning_rate_at(OptimSettings(2.0, 0.25, decay, 0.1), step, 20) for step in range(1, 21)]
        assert rates == approx([0.4, 0.8, 1.2, 1.6, *reference(np.arange(16)).tolist()], rel=1e-5)


def test_the_shaped_loss_weighs_a_token_most_at_a_probability_of_gamma():
    p = np.array([[0.01, 0.1, 0.9]])
    loss, gradient = loss_of(np.log(p), [[0, 0, 0]], [2.0], [[1, 1, 1]], off_policy=True)
    assert loss == approx(-2 * (1 / 11 + 1 / 2 + 9 / 10) / 3)
    assert (-3 * gradient[0]).tolist() == approx([2 * 0.001 / 0.11**2, 2 / 4, 2 * 0.09], rel=1e-5)


def test_without_the_clip_any_ratio_has_a_gradient():
    loss, gradient = loss_of(np.log([[0.9], [0.1]]), np.log([[0.3], [0.5]]), [1.0, -1.0], [[1], [1]], clip=False)
    assert loss == approx((-3 + 0.2) / 2)
    assert gradient[:, 0].tolist() == approx([-1.5, 0.1])
