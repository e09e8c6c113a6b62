"""Attention in parts: a query reads a shared prompt and its own row apart, and the parts are merged.

A softmax over two sets of keys is the two softmaxes weighted by their normalisers. So a prompt's
keys and values exist once, however many rollouts read them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from hintrl import ladder
from hintrl.parallel.layout import Layout

MOST_BLOCKS, SMALLEST_BLOCK = 8, 32
PLACE_BLOCKS = 4
TPU_LANES = 128
_MASKED = -1e30  # finite, so that a part with no visible key gets weight 0 and not NaN


class KeysValues(NamedTuple):
    """Each is [B, K, U, H], with a leading L in a cache."""

    keys: jax.Array
    values: jax.Array


class Part(NamedTuple):
    out_BTKQH: jax.Array
    log_mass_BTKQ: jax.Array

    def regroup(self, batch: int, tokens: int) -> "Part":
        return Part(*(x.reshape(batch, tokens, *x.shape[2:]) for x in self))


def attend(q_BTKQH: jax.Array, kv: KeysValues, visible_BTU: jax.Array, head_width: int = 0) -> Part:
    scores = jnp.einsum("btkqh,bkuh->bktqu", q_BTKQH, kv.keys, preferred_element_type=jnp.float32)
    scores = jnp.where(visible_BTU[:, None, :, None, :], scores * (head_width or q_BTKQH.shape[-1]) ** -0.5, _MASKED)
    peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    mass = weights.sum(-1, keepdims=True)
    weights = weights.astype(kv.values.dtype)
    out = jnp.einsum("bktqu,bkuh->bktqh", weights, kv.values, preferred_element_type=jnp.float32) / mass
    return Part(out.swapaxes(1, 2), (peak + jnp.log(mass))[..., 0].swapaxes(1, 2))


def merge(*parts: Part) -> jax.Array:
    shares = jax.nn.softmax(jnp.stack([part.log_mass_BTKQ for part in parts]), axis=0)
    return sum((share[..., None] * part.out_BTKQH for share, part in zip(shares, parts, strict=True)), jnp.zeros(()))


def attend_causally(q_BTKQH: jax.Array, kv: KeysValues, mask_BT: jax.Array | None = None) -> Part:
    visible_BTU = jnp.tri(q_BTKQH.shape[1], dtype=bool)[None]
    return attend(q_BTKQH, kv, visible_BTU if mask_BT is None else visible_BTU & mask_BT[:, None, :])


class Seating(NamedTuple):
    """Which decode slots read which prompt. A seat is one of a prompt's G places, numbered p * G + g."""

    slot_PG: jax.Array
    seat_S: jax.Array
    prompt_mask_PU: jax.Array
    places_in_use: jax.Array  # no live slot reads a later place


def attend_slots(
    layout: Layout,
    q_S1KQH: jax.Array,
    new: KeysValues,
    own: jax.Array,
    prompts: KeysValues,
    layer: jax.Array,
    length_S: jax.Array,
    seating: Seating,
) -> jax.Array:
    """For decoding: each slot's query reads its prompt, its own past and itself."""
    so_far = _join(_attend_prompts(layout, q_S1KQH, prompts, layer, seating), attend_causally(q_S1KQH, new))
    return _attend_filled(q_S1KQH, own, layer, length_S, so_far).out_BTKQH


def _attend_prompts(layout: Layout, q_S1KQH: jax.Array, pool: KeysValues, layer: jax.Array, seating: Seating) -> Part:
    """Queries travel to their prompt's seats, so each prompt is read once, however many rollouts it has."""
    (P, G), (_, _, K, U, H) = seating.slot_PG.shape, pool.keys.shape
    size = P // PLACE_BLOCKS

    def attend_places(start: jax.Array | int, count: int) -> Part:
        slots, mask = (jax.lax.dynamic_slice_in_dim(x, start, count) for x in (seating.slot_PG, seating.prompt_mask_PU))
        kv = KeysValues(*(jax.lax.dynamic_slice(x, (layer, start, 0, 0, 0), (1, count, K, U, H))[0] for x in pool))
        by_seat = attend(q_S1KQH[slots, 0], kv, mask[:, None, :]).regroup(count * G, 1)
        return Part(*(x[jnp.clip(seating.seat_S - start * G, 0, count * G - 1)] for x in by_seat))

    def add_block(number: jax.Array, part: Part) -> Part:
        here_S = seating.seat_S // (size * G) == number
        pairs = zip(attend_places(number * size, size), part, strict=True)
        return Part(*(jnp.where(here_S.reshape(-1, *[1] * (x.ndim - 1)), x, before) for x, before in pairs))

    if layout.mesh.size > 1 or P % PLACE_BLOCKS:  # a block of a sharded pool would have to travel
        return attend_places(0, P)
    nothing = Part(jnp.zeros(q_S1KQH.shape), jnp.zeros(q_S1KQH.shape[:-1]))
    return jax.lax.fori_loop(0, -(-seating.places_in_use // size), add_block, nothing)


def block_size(cache_length: int) -> int:
    return min(max(ladder.next_power_of_two(cache_length // MOST_BLOCKS), SMALLEST_BLOCK), cache_length)


def _attend_filled(q_S1KQH: jax.Array, own: jax.Array, layer: jax.Array, length_S: jax.Array, so_far: Part) -> Part:
    """Reads the cache a block at a time, and only as far as its longest row."""
    (S, _, K, _, H), T = q_S1KQH.shape, own.shape[3]
    size = block_size(T)

    def add_block(number: jax.Array, part: Part) -> Part:
        start = jnp.minimum(number * size, T - size)  # the last block may reach back into the one before
        block = jax.lax.dynamic_slice(own, (layer, 0, 0, start, 0), (1, S, K, size, 2 * H))[0]
        at = start + jnp.arange(size)
        return _join(part, _attend_paired(q_S1KQH, block, (at >= number * size) & (at < length_S[:, None, None])))

    return jax.lax.fori_loop(0, -(-length_S.max() // size), add_block, so_far)


def _attend_paired(q_S1KQH: jax.Array, paired: jax.Array, visible: jax.Array) -> Part:
    """`paired` has each key beside its value.

    To split narrow heads, a TPU would transpose the whole cache. So the pairs serve as both, and the query is
    padded with zeros to ignore the values.
    """
    H = q_S1KQH.shape[-1]
    if H % TPU_LANES == 0:
        return attend(q_S1KQH, KeysValues(paired[..., :H], paired[..., H:]), visible)
    wide_q = jnp.concatenate([q_S1KQH, jnp.zeros_like(q_S1KQH)], axis=-1)
    out, log_mass = attend(wide_q, KeysValues(paired, paired), visible, head_width=H)
    return Part(out[..., H:], log_mass)


def _join(first: Part, second: Part) -> Part:
    return Part(merge(first, second), jnp.logaddexp(first.log_mass_BTKQ, second.log_mass_BTKQ))
