"""What a row promises: log-probs that are filled in, and tokens that are only context."""

import inspect
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hintrl
from hintrl import Group, HintRLError, rl
from hintrl.training.guide import Guide
from tests.helpers import BARE, DESCENT, NumberPrompter, assert_trees_close, learn, make_batches, make_state, rollout
from tests.models import plain_log_probs, random_model

MODEL, PARAMS = random_model()
LATER = {name: weight + 0.02 * np.sin(99 * np.asarray(weight)) for name, weight in PARAMS.items()}
HINTED = BARE.with_hint("6 7")
EVERY_TERM = {"affinity_lambda": 1.0, "kl_weight": 0.3, "entropy_weight": 0.1, "teacher": "initial"}


def hinted_group(outcomes):
    rollouts = [rollout(outcome, HINTED, tokens=[5 + n, 9, 11, 3]) for n, outcome in enumerate(outcomes)]
    return Group(tuple(rollouts)).trained_under(BARE)


def metrics_of(state, batch):
    return {name: float(mean) for name, mean in hintrl.update(state=state, batch=batch)[1].items()}


def test_a_batch_has_the_old_log_probs_of_the_state_that_made_it_whenever_it_is_used():
    group = hinted_group([1, 0, 0])
    first, second = make_batches(make_state(MODEL, PARAMS, affinity_lambda=1.0), [group, group], updates=2)
    expected = plain_log_probs(MODEL, PARAMS, NumberPrompter().tokens(BARE), group.rollouts[0].tokens)
    np.testing.assert_allclose(first.groups.old_log_probs_GT[0, 0, :4], expected, atol=1e-5)

    of_first, of_second = (metrics_of(make_state(MODEL, LATER, affinity_lambda=1.0), x) for x in (first, second))
    assert of_first["aapo/gate"] < 0.9
    assert of_first["policy/clipped_share"] > 0
    assert of_first == pytest.approx(of_second, nan_ok=True)


@pytest.mark.parametrize("name", [name for name in hintrl.__all__ if inspect.isfunction(getattr(hintrl, name))])
def test_no_wrapper_of_a_public_function_refuses_keywords(name):
    function = getattr(hintrl, name)
    while hasattr(function, "__wrapped__"):
        assert function.__code__.co_flags & inspect.CO_VARKEYWORDS
        function = function.__wrapped__
    assert not function.__code__.co_posonlyargcount


def after_a_step(groups, buffer=256, **keys):
    """The gradient and the metrics, under a loss with every term, whose reference and guide are other weights."""
    state = make_state(MODEL, PARAMS, initial=jax.device_put(LATER), **DESCENT, **{**EVERY_TERM, **keys})
    policy = replace(state.rule.policy, guide=Guide(MODEL, state.rule.loss), log_entropy=True)
    state, metrics = learn(replace(state, rule=replace(state.rule, policy=policy)), groups, buffer=buffer)
    del metrics["update/real_share"]
    return jax.tree.map(np.subtract, *jax.device_get((PARAMS, state.params))), metrics


def test_a_hinted_group_without_advantage_keeps_its_other_terms():
    rollouts = hinted_group([0, 0, 0]).taught_under(HINTED).rollouts
    group = Group((*rollouts[:2], rollouts[2].as_supervised()))
    gated, metrics = after_a_step([group])
    ungated, ungated_metrics = after_a_step([group], affinity_lambda=0.0)
    assert metrics["loss"] == pytest.approx(ungated_metrics["loss"], rel=1e-5)
    assert metrics["optim/grad_norm"] > 0.1
    assert_trees_close(gated, ungated)
    assert rl.aapo_gate([[0.0]], [0.0]) == rl.measure_affinity([[0.0]], [0.0]).affinity == 0


def masked_group(seed, fill):
    """Rollouts with tokens in mid-response that take no loss. All that is stored for those tokens is `fill`."""
    rng, rollouts = np.random.default_rng(seed), []
    for number in range(4):
        length = rng.integers(3, 10)
        mask = rng.random(length) < 0.6
        mask[rng.integers(length)] = True
        log_probs = np.where(mask, rng.normal(-3.7, 0.1, length), -abs(fill))
        one = rollout(number % 2, HINTED, tokens=rng.integers(3, 40, length).tolist(), log_probs=log_probs)
        one = replace(one, loss_mask=tuple(mask.tolist()), weight_steps=(0,) * length)
        variants = [one, one.taught_under(HINTED), one.as_supervised(), one.as_off_policy()]
        variants.append(one.with_advantages(np.where(mask, rng.normal(size=length), fill)))
        rollouts.append(variants[rng.integers(len(variants))])
    return Group(tuple(rollouts))


def with_masked_ending(one, tokens):
    def longer(values, value):
        return values and (*values, *[value] * len(tokens))

    return replace(
        one,
        tokens=(*one.tokens, *tokens),
        loss_mask=longer(one.loss_mask, False),
        log_probs=longer(one.log_probs, -1.0),
        advantages=longer(one.advantages, 5.0),
        weight_steps=longer(one.weight_steps, 0),
    )


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.lists(st.integers(3, 39), min_size=1, max_size=6))
def test_masked_tokens_change_neither_the_loss_nor_the_metrics_nor_the_gradient(seed, ending):
    """Neither what is stored for them matters, nor any that no trained token follows."""
    expected_gradient, expected = after_a_step([masked_group(seed, 0.0)])
    other = masked_group(seed, 50.0)
    other = other.with_rollouts(with_masked_ending(one, ending) for one in other.rollouts)
    gradient, metrics = after_a_step([other])
    expected.update({name: x for name, x in metrics.items() if name.startswith("flops/")})  # they are still read
    assert metrics == pytest.approx(expected, abs=1e-4)
    assert_trees_close(gradient, expected_gradient)


def test_a_masked_token_is_context_for_those_after_it():
    tokens, mask = (5, 20, 21, 7), (True, False, False, True)
    one = replace(rollout(1, tokens=tokens).as_supervised(), loss_mask=mask)
    _, metrics = after_a_step([Group((one,))])
    log_probs = plain_log_probs(MODEL, PARAMS, NumberPrompter().tokens(BARE), tokens)
    assert metrics["supervised/loss"] == pytest.approx(-log_probs[[0, 3]].mean(), abs=1e-4)
    assert metrics["tokens/trained"] == 2
    with pytest.raises(HintRLError, match="4 tokens, and a loss mask of 1"):
        replace(one, loss_mask=(True,))
