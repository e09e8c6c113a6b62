"""Chooses the next token from logits."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model.fusion import computed_once

NEVER = -1e30  # a logit whose token has probability 0


class Choice(NamedTuple):
    token: Any
    log_prob: Any
    entropy: Any


def choose(logits_SV: jax.Array, uniform_S2: jax.Array, temperature_S: jax.Array, top_k: int, top_p: float) -> Choice:
    """A token for each row. Temperature 0 is greedy, and is scored at temperature 1.

    Log-probs are those before top-k and top-p, as the trainer computes them: unchanged weights then give a ratio of 1.
    The vocabulary is cut into N blocks of U. A block is chosen, and then a token in it, so a row needs two random
    numbers, and nothing searches all of its ids.
    """
    greedy_S = temperature_S == 0
    logits_SNU = computed_once(_in_blocks, logits_SV)
    block_peak_SN = logits_SNU.max(-1)
    peak_S11 = block_peak_SN.max(-1)[:, None, None]
    tempered_SNU = (logits_SNU - peak_S11) * (1 / jnp.where(greedy_S, 1, temperature_S))[:, None, None]
    weights_SNU = jnp.exp(tempered_SNU)
    mass_S = weights_SNU.sum(-1).sum(-1)

    kept_SNU = weights_SNU
    if top_k:
        kept_SNU = _keep_likeliest(kept_SNU, jnp.ones_like(kept_SNU), top_k)
    if top_p < 1:
        kept_SNU = _keep_likeliest(kept_SNU, kept_SNU, top_p * kept_SNU.sum((1, 2), keepdims=True))

    row_S = jnp.arange(len(logits_SV))
    drawn_block_S = _invert_cdf(kept_SNU.sum(-1), uniform_S2[:, 0])
    block_S = jnp.where(greedy_S, block_peak_SN.argmax(-1), drawn_block_S)
    drawn_place_S = _invert_cdf(kept_SNU[row_S, block_S], uniform_S2[:, 1])
    place_S = jnp.where(greedy_S, logits_SNU[row_S, block_S].argmax(-1), drawn_place_S)

    log_mass_S = jnp.log(mass_S)
    mean_tempered_S = (weights_SNU * tempered_SNU).sum(-1).sum(-1) / mass_S
    return Choice(
        token=block_S * logits_SNU.shape[-1] + place_S,
        log_prob=tempered_SNU[row_S, block_S, place_S] - log_mass_S,
        entropy=log_mass_S - mean_tempered_S,
    )


def held_to(choices_SK: jax.Array, logits_SV: jax.Array, choice: Choice) -> Choice:
    """The choice, but a row that has choices takes the likeliest of them, with a log-prob of 0. -1 pads them."""
    logits_SK = jnp.take_along_axis(logits_SV, choices_SK, axis=-1)
    best_S1 = jnp.where(choices_SK >= 0, logits_SK, -jnp.inf).argmax(-1, keepdims=True)
    token_S = jnp.take_along_axis(choices_SK, best_S1, axis=-1)[:, 0]
    free_S = token_S < 0
    return Choice(
        token=jnp.where(free_S, choice.token, token_S),
        log_prob=jnp.where(free_S, choice.log_prob, 0),
        entropy=jnp.where(free_S, choice.entropy, 0),
    )


def _in_blocks(logits_SV: jax.Array) -> jax.Array:
    S, V = logits_SV.shape
    size = math.isqrt(V - 1) + 1
    return jnp.pad(logits_SV, ((0, 0), (0, -V % size)), constant_values=NEVER).reshape(S, -1, size)


def _keep_likeliest(weights_SNU: jax.Array, counts_SNU: jax.Array, enough: jax.Array | int) -> jax.Array:
    """The weights, zeroed but for the fewest likeliest tokens whose `counts` reach `enough`. Ties are all kept.

    The threshold is found bit by bit, since positive floats order as their bits do. Sorting a vocabulary is far slower.
    """
    bits_SNU = jax.lax.bitcast_convert_type(weights_SNU, jnp.int32)

    def try_bit(number: jax.Array, threshold_S11: jax.Array) -> jax.Array:
        higher_S11 = threshold_S11 | (1 << (29 - number))  # the largest weight, 1.0, is below 2**30
        reached_S11 = jnp.where(bits_SNU >= higher_S11, counts_SNU, 0).sum((1, 2), keepdims=True) >= enough
        return jnp.where(reached_S11, higher_S11, threshold_S11)

    threshold_S11 = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros((len(weights_SNU), 1, 1), jnp.int32))
    return jnp.where(bits_SNU >= threshold_S11, weights_SNU, 0)


def _invert_cdf(weights: jax.Array, uniform_S: jax.Array) -> jax.Array:
    """The entry of each row at which the running sum of the weights reaches that share of their total."""
    # Rounding in the running sum must never select an entry of weight 0.
    cdf = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), -1)
    return (cdf >= uniform_S[:, None] * cdf.max(-1, keepdims=True)).argmax(-1)
