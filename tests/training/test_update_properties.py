"""Loss, Affinity and gradients against a plain pass over whole sequences, written from the equations."""

import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hintrl.model.attention.tpu import Splash
from hintrl.records import Group, Outcome, Problem, Prompt
from hintrl.training.update import update
from tests.helpers import DESCENT, NumberPrompter, assert_trees_close, loss_with, make_batches, make_state, rollout
from tests.models import random_model

pytestmark = pytest.mark.slow

P, G, LENGTH, CAP, TEMPERATURE = 3, 5, 24, 16, 0.8
tokens_of = NumberPrompter().tokens


def ranked(rewards_G, valid_G):
    return (rewards_G > rewards_G.mean(where=valid_G)) - 0.4


def across_rows(log_probs_GT, old_log_probs_GT, advantages_G, mask_GT):
    """Each token's loss depends on every other row of its group."""
    log_ratio_GT = log_probs_GT - old_log_probs_GT
    centre = jnp.where(mask_GT, log_probs_GT, 0).sum() / jnp.maximum(mask_GT.sum(), 1)
    return -advantages_G[:, None] * jnp.exp(log_ratio_GT) + 0.1 * (log_probs_GT - centre) ** 2


def soft_gate(log_ratio_GT, advantages_G, mask_GT):
    return jnp.exp(-jnp.where(mask_GT, jnp.abs(log_ratio_GT), 0).max())


HOOKS = {"advantage": f"{__name__}:ranked", "token_loss": f"{__name__}:across_rows", "gate": f"{__name__}:soft_gate"}
# (loss keys, mesh, buffer, logit chunk, decoder fields). Between them they set every key of the loss.
CASES = {
    "hint": ({"affinity_lambda": 1.0}, (1, 1), 24, 8, {"remat": True, "remat_policy": "products"}),
    "hint_is, gap weights": (
        {"affinity_lambda": 2.0, "hinted_old_log_probs": "sampler", "gap_weight_cap": 1.1, "aggregation": "token"},
        (2, 4),
        24,
        1024,
        {"remat": True},
    ),
    "gspo, KL": (
        {"ratio": "sequence", "clip_low": 0.03, "clip_high": 0.05, "rescore": True, "kl_weight": 0.3},
        (8, 1),
        24,
        1024,
        {},
    ),
    "luffy, several blocks": (
        {"clip": False, "divide_by_std": False, "aggregation": "constant", "entropy_weight": 0.1, "shaping_gamma": 0.3},
        (1, 1),
        200,
        48,
        {},
    ),
    "supervised rows": ({"supervised_weight": 0.7, "mask_cut_off": True}, (2, 1), 24, 8, {}),
    "hooks": ({**HOOKS, "affinity_lambda": 1.0, "mask_cut_off": True, "affinity_epsilon": 0.3}, (1, 8), 24, 1024, {}),
    "splash": (
        {"affinity_lambda": 1.0},
        (2, 1),
        8,
        1024,
        {"packed_kernel": Splash(interpret=True), "remat": True, "remat_policy": "attention"},
    ),
}


@jax.jit
def whole_sequences(params, tokens):
    """The log-prob of each token, and the entropy there."""
    logits = MODEL.apply({"params": params}, tokens.reshape(P * G, -1), np.ones((P * G, LENGTH), bool))
    table = jnp.roll(jax.nn.log_softmax(logits / TEMPERATURE), 1, axis=1).reshape(P, G, LENGTH, -1)
    return jnp.take_along_axis(table, tokens[..., None], -1)[..., 0], -(jnp.exp(table) * table).sum(-1)


MODEL, SAMPLING = random_model()
LATER, REFERENCE = ({k: w + scale * jnp.sin(99 * w) for k, w in SAMPLING.items()} for scale in (0.01, 0.03))


def by_row(groups, value, dtype=np.float32):
    table = np.zeros((P, G), dtype)
    for p, group in enumerate(groups):
        table[p, : len(group.rollouts)] = [value(r) for r in group.rollouts]
    return table


def by_token(groups, value, dtype=np.float32):
    """Each row's values, after the prompt that it is trained under."""
    table = np.zeros((P, G, LENGTH), dtype)
    for p, group in enumerate(groups):
        for g, r in enumerate(group.rollouts):
            start = len(tokens_of(r.trained_under))
            table[p, g, start : start + len(r.tokens)] = value(p, g, r)
    return table


def sequences(groups, prompt_of):
    table = np.zeros((P, G, LENGTH), np.int32)
    for p, group in enumerate(groups):
        for g, r in enumerate(group.rollouts):
            table[p, g, : len(tokens_of(prompt_of(r))) + len(r.tokens)] = tokens_of(prompt_of(r)) + r.tokens
    return table


def random_groups(seed, by_token_advantages, supervised):
    """Ragged, with hints kept and dropped, supplied text, checker errors, and a sampler that is slightly off."""
    rng, groups = np.random.default_rng(seed), []
    for p in range(P):
        bare = Prompt(Problem("p", " ".join(map(str, rng.integers(3, 40, rng.integers(0, 5)))), ""))
        rollouts = []
        for g in range(rng.integers(3, G + 1)):
            sampled = bare.with_hint("6 7") if p != 1 and rng.random() < 0.8 else bare
            outcome = [1, 0][g] if g < 2 else rng.choice(["correct", "wrong", "cut_off", "checker_error"])
            r = rollout(outcome, sampled, tokens=rng.integers(0, 40, rng.integers(1, CAP + 1)).tolist())
            r = replace(r, trained_under=bare if rng.random() < 0.7 else sampled)
            if by_token_advantages and rng.random() < 0.2:
                r = r.with_advantages(rng.normal(size=len(r.tokens)))
            if supervised and g >= 2 and (g == 2 or rng.random() < 0.5):
                r = r.as_supervised()
            rollouts.append(r.as_off_policy() if rng.random() < 0.15 else r)
        groups.append(Group(tuple(rollouts)))
    exact = np.asarray(whole_sequences(SAMPLING, sequences(groups, lambda r: r.sampled_under))[0])

    def under_sampled(p, g, r):
        return exact[p, g, len(tokens_of(r.sampled_under)) :][: len(r.tokens)]

    def with_log_probs(p, g, r):
        noisy = under_sampled(p, g, r) + rng.normal(0, 0.1, len(r.tokens))
        return replace(r, log_probs=None if rng.random() < 0.15 else tuple(noisy))

    groups = [Group(tuple(with_log_probs(p, *x) for x in enumerate(one.rollouts))) for p, one in enumerate(groups)]
    return groups, by_token(groups, under_sampled)


def plain_inputs(loss, groups, under_sampled):
    tokens = sequences(groups, lambda r: r.trained_under)
    sampler = by_token(groups, lambda p, g, r: r.log_probs or 0)
    moved = by_row(groups, lambda r: r.sampled_under != r.trained_under, bool)[..., None]
    supplied, shaped = (by_row(groups, f, bool)[..., None] for f in (lambda r: r.supplied, lambda r: r.off_policy))
    old = under_sampled if loss.rescore or loss.gap_weight_cap else sampler
    old = np.where(
        supplied | (moved & (loss.hinted_old_log_probs == "rescored")), whole_sequences(SAMPLING, tokens)[0], old
    )
    gap = np.minimum(np.exp(under_sampled - sampler), loss.gap_weight_cap) if loss.gap_weight_cap else 1.0

    rewards = by_row(groups, lambda r: r.reward)
    judged = by_row(groups, lambda r: r.judged and not r.supervised, bool)
    supervised = by_token(groups, lambda p, g, r: r.supervised, bool)  # whatever their verdict
    earned = np.zeros((P, G), np.float32)
    for p in range(P):
        x = rewards[p, judged[p]]
        earned[p, judged[p]] = (x - x.mean()) / (x.std(ddof=1) + 1e-4 if loss.divide_by_std else 1)
        earned[p] = np.asarray(ranked(rewards[p], judged[p])) if loss.advantage else earned[p]
    mask = by_token(groups, lambda p, g, r: r.judged and not (loss.mask_cut_off and r.outcome is Outcome.CUT_OFF), bool)
    return {
        "tokens": tokens,
        "mask": mask & ~supervised,
        "supervised": supervised,
        "old": np.where(shaped, 0, old),
        "gap": np.where(supplied | shaped, 1, gap * np.ones_like(old)),
        "reference": whole_sequences(REFERENCE, tokens)[0],
        "earned": earned,
        "advantages": by_token(groups, lambda p, g, r: r.advantages or earned[p, g]),
        "shaped": shaped,
        "hinted": np.array([group.hinted for group in groups]),
    }


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.value_and_grad, argnums=1, has_aux=True)
def plain_loss(loss, params, x):
    new, entropy = whole_sequences(params, x["tokens"])
    mask, advantages, lengths = x["mask"], x["advantages"], jnp.maximum(x["mask"].sum(-1, keepdims=True), 1)
    log_ratio = jnp.where(mask, new - x["old"], 0)
    ratio = jnp.exp(log_ratio.sum(-1, keepdims=True) / lengths if loss.ratio == "sequence" else log_ratio)
    held = jnp.clip(ratio, 1 - loss.clip_low, 1 + loss.clip_high) if loss.clip else ratio
    losses = -jnp.where(held * advantages < ratio * advantages, held, ratio) * advantages
    losses = jnp.where(x["shaped"], -advantages * jnp.exp(new) / (jnp.exp(new) + loss.shaping_gamma), losses)
    if loss.function:
        losses = jax.vmap(across_rows)(new * mask, x["old"] * mask, x["earned"], mask)
    d = jnp.where(mask, x["reference"] - new, 0)
    losses = losses * x["gap"] - loss.entropy_weight * entropy + loss.kl_weight * (jnp.exp(d) - d - 1)

    log_ratio, measured = jax.lax.stop_gradient(log_ratio), mask & ~x["shaped"]
    weight = jnp.abs(advantages) * measured
    inside = weight * (jnp.abs(jnp.exp(log_ratio) - 1) <= loss.affinity_epsilon)

    def mean(values, weights):
        return (values * weights).sum((1, 2), keepdims=True) / jnp.maximum(weights.sum((1, 2), keepdims=True), 1e-30)

    spread = jnp.sqrt(mean((log_ratio - mean(log_ratio, inside)) ** 2, inside))
    affinity = (mean(inside > 0, weight) * jnp.exp(-spread / (math.log(1 + loss.affinity_epsilon) / 2))).ravel()
    gate = jax.vmap(soft_gate)(log_ratio, x["earned"], measured) if loss.function else affinity
    losses = jnp.where(mask, losses, 0) * jnp.where(x["hinted"], gate**loss.affinity_lambda, 1)[:, None, None]
    rows = mask.any(-1).sum()
    divisor = {"sequence": lengths * rows, "token": mask.sum(), "constant": CAP * rows}[loss.aggregation]
    supervised = -(new * x["supervised"]).sum() / jnp.maximum(x["supervised"].sum(), 1)
    return (losses / divisor).sum() + loss.supervised_weight * supervised, affinity.mean()


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=5)
@given(seed=st.integers(0, 10**6), order=st.permutations(range(P)))
def test_the_packed_update_equals_a_plain_pass(case, seed, order):
    """The first batch meets the weights that sampled. The second meets later ones."""
    keys, mesh, buffer, chunk, fields = CASES[case]
    model, loss = random_model(*mesh)[0].clone(**fields), loss_with(**keys)
    groups, under_sampled = random_groups(seed, not loss.function, supervised="supervised_weight" in keys)
    inputs, reference = plain_inputs(loss, groups, under_sampled), jax.device_put(REFERENCE, model.shardings(REFERENCE))

    def state_of(params):
        return make_state(model, params, TEMPERATURE, chunk, reference, **DESCENT, **keys)

    batches = make_batches(state_of(SAMPLING), [groups[p] for p in order] * 2, updates=2, buffer=buffer)
    if inputs["supervised"].any():
        assert all(len(batch.passes) > 1 for batch in batches)
    for batch, params in zip(batches, (SAMPLING, LATER), strict=True):
        (value, affinity), grads = plain_loss(loss, params, inputs)
        state, metrics = update(state_of(params), batch)
        found = [float(metrics[name].total / metrics[name].count) for name in ("loss", "aapo/affinity")]
        assert found == pytest.approx([float(value), float(affinity)], abs=2e-4)
        assert_trees_close(jax.tree.map(np.subtract, *jax.device_get((params, state.params))), grads, atol=5e-5)


def test_a_gated_group_that_spans_passes_is_previewed_and_no_other():
    rows = [rollout(outcome, Prompt(Problem("p", "3", ""), "6"), tokens=[5] * 12) for outcome in (1, 0, 0)]
    state = make_state(MODEL, SAMPLING, affinity_lambda=1.0)
    hinted = Group(tuple(rows)).trained_under(rows[0].sampled_under.bare)
    plain = Group(tuple(replace(r, sampled_under=r.trained_under) for r in hinted.rollouts))
    batches = make_batches(state, [hinted, hinted, plain], updates=3, buffer=24)
    assert [(len(batch.passes), len(batch.previews)) for batch in batches] == [(3, 2), (3, 2), (3, 0)]
