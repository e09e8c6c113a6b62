"""Chooses the next token from logits."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Choice(NamedTuple):
    token: jax.Array
    log_prob: jax.Array
    entropy: jax.Array


def choose(logits_SV: jax.Array, uniform_S2: jax.Array, temperature_S: jax.Array, top_k: int, top_p: float) -> Choice:
    """Temperature 0 is greedy, and is scored at temperature 1.

    Log-probs are those before top-k and top-p, as the trainer computes them: unchanged weights
    then give a ratio of 1.
    """
    greedy_S = temperature_S == 0
    log_probs_SV = jax.nn.log_softmax(logits_SV / jnp.where(greedy_S, 1, temperature_S)[:, None])
    probs_SV = kept_SV = jnp.exp(log_probs_SV)
    if top_k:
        kept_SV = _keep_likeliest(kept_SV, jnp.ones_like(kept_SV), top_k)
    if top_p < 1:
        kept_SV = _keep_likeliest(kept_SV, kept_SV, top_p * kept_SV.sum(-1, keepdims=True))
    token_S = jnp.where(greedy_S, logits_SV.argmax(-1), _draw(kept_SV, uniform_S2))
    log_prob_S = jnp.take_along_axis(log_probs_SV, token_S[:, None], axis=-1)[:, 0]
    return Choice(token_S, log_prob_S, -(probs_SV * log_probs_SV).sum(-1))


def held_to(choices_SK: jax.Array, logits_SV: jax.Array, choice: Choice) -> Choice:
    """A row that has choices takes the likeliest of them, and has a log-prob of 0. -1 pads them."""
    logits_SK = jnp.where(choices_SK >= 0, jnp.take_along_axis(logits_SV, choices_SK, axis=-1), -jnp.inf)
    token_S = jnp.take_along_axis(choices_SK, logits_SK.argmax(-1, keepdims=True), axis=-1)[:, 0]
    free_S = token_S < 0
    return Choice(jnp.where(free_S, choice.token, token_S), *(jnp.where(free_S, x_S, 0) for x_S in choice[1:]))


def _keep_likeliest(probs_SV: jax.Array, weights_SV: jax.Array, enough: jax.Array | int) -> jax.Array:
    """Zeroes all but the fewest likeliest tokens whose weights reach `enough`. Ties are all kept.

    The threshold is found bit by bit, since positive floats order as their bits do: sorting a
    vocabulary is far slower.
    """
    bits_SV = jax.lax.bitcast_convert_type(probs_SV, jnp.int32)

    def try_bit(i: jax.Array, threshold_S1: jax.Array) -> jax.Array:
        higher = threshold_S1 | (1 << (29 - i))  # 1.0 is below 2**30
        reached = jnp.where(bits_SV >= higher, weights_SV, 0).sum(-1, keepdims=True) >= enough
        return jnp.where(reached, higher, threshold_S1)

    threshold_S1 = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros((len(probs_SV), 1), jnp.int32))
    return jnp.where(bits_SV >= threshold_S1, probs_SV, 0)


def _draw(weights_SV: jax.Array, uniform_S2: jax.Array) -> jax.Array:
    """A block of the vocabulary, then a token in it: two random numbers for a row, not one for each id."""
    S, V = weights_SV.shape
    size = math.isqrt(V - 1) + 1
    blocks = jnp.pad(weights_SV, ((0, 0), (0, -V % size))).reshape(S, -1, size)
    block_S = _invert_cdf(blocks.sum(-1), uniform_S2[:, 0])
    return block_S * size + _invert_cdf(blocks[jnp.arange(S), block_S], uniform_S2[:, 1])


def _invert_cdf(weights: jax.Array, uniform_S: jax.Array) -> jax.Array:
    # Rounding in the running sum must never select an entry of weight 0.
    cdf = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), -1)
    return (cdf >= uniform_S[:, None] * cdf.max(-1, keepdims=True)).argmax(-1)
