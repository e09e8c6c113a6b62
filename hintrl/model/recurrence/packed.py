"""The recurrence over a packed buffer, in which rows share their prompts.

The buffer is read in another order: a prompt, then each of its rows, then the next prompt. Two states pass along it.
One is the last token's, and the other is that at the end of the last prompt, from which each of its rows starts.
So no prompt is repeated, and no row is padded.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.model.attention.interface import Span
from hintrl.model.recurrence import rule
from hintrl.model.recurrence.rule import Gates, Links, StateHeads

CHUNK = 64
NOWHERE = np.iinfo(np.int32).max  # a place beyond any buffer, which reads as 0


class Order(NamedTuple):
    """A buffer's tokens in the order of reading."""

    places_T: Any
    prompt_length_T: Any  # of the shared prompt that the token belongs to, or follows


class Route(NamedTuple):
    places_AT: jax.Array  # of each token's predecessors, oldest first, and then its own
    links: Links
    read_at_T: jax.Array  # for each place of the buffer, its turn in the order


def reading_order(size: int, spans_by_shard: Sequence[Sequence[Span]]) -> Order:
    """The order for each shard's buffer. This runs on the host."""
    shape = len(spans_by_shard), size
    order = Order(np.full(shape, NOWHERE, np.int32), np.zeros(shape, np.int32))
    for shard, spans in enumerate(spans_by_shard):
        by_prompt: dict[range, list[range]] = {}
        for prompt, own in spans:
            by_prompt.setdefault(prompt, []).append(own)
        start = 0
        for prompt, rows in by_prompt.items():
            for part in (prompt, *rows):
                end = start + len(part)
                order.places_T[shard, start:end] = np.arange(part.start, part.stop)
                order.prompt_length_T[shard, start:end] = len(prompt)
                start = end
    return order


def route(order: Order, buffer_positions_T: jax.Array, taps: int) -> Route:
    """What `read` needs of one buffer. It is worked out once, for all layers."""
    size = len(buffer_positions_T)
    chunk = min(CHUNK, size)
    padding = 0, -size % chunk
    places_T = jnp.pad(order.places_T, padding, constant_values=NOWHERE)
    prompt_length_T = jnp.pad(order.prompt_length_T, padding)
    positions_T = _at(buffer_positions_T, places_T)
    turn_T = jnp.arange(len(places_T))
    first_turn_T = jax.lax.cummax(jnp.where(positions_T == 0, turn_T, 0))  # of its prompt

    def predecessor(behind: int) -> jax.Array:
        position_T = positions_T - behind
        its_turn_T = jnp.where(position_T < prompt_length_T, first_turn_T + position_T, turn_T - behind)
        return jnp.where(position_T >= 0, places_T[its_turn_T], NOWHERE)

    return Route(
        places_AT=jnp.stack([predecessor(behind) for behind in reversed(range(taps))]),
        links=_links(positions_T, prompt_length_T, chunk),
        read_at_T=jnp.full(size, NOWHERE).at[places_T].set(turn_T, mode="drop"),
    )


def read(heads: StateHeads, filter_KXA: jax.Array, qkv_TKX: jax.Array, gates: Gates, route: Route) -> jax.Array:
    """The output [T, K, Q, E], in the buffer's own order. That of padding is 0."""
    taps = [_at(qkv_TKX, places_T) for places_T in route.places_AT]
    gates = Gates(*(_at(gate_TKQ, route.places_AT[-1]) for gate_TKQ in gates))
    tokens = rule.convolved(heads, filter_KXA, taps, gates)
    out_TKQE, _ = rule.in_chunks(tokens, route.links, jnp.zeros((2, *heads.state_shape)))
    return _at(out_TKQE, route.read_at_T)


def _links(positions_T: jax.Array, prompt_length_T: jax.Array, chunk: int) -> Links:
    """A part is a prompt or a row, and a family is a prompt with its rows. Each place of padding is a family."""
    starts_family_T = positions_T == 0
    starts_part_T = starts_family_T | (positions_T == prompt_length_T)
    starts_family_NC = starts_family_T.reshape(-1, chunk)
    starts_part_NC = starts_part_T.reshape(-1, chunk)
    family_NC = starts_family_NC.cumsum(-1)  # 0 is the one that the chunk before ended in
    part_NC = starts_part_NC.cumsum(-1)
    in_prompt_NC = (positions_T < prompt_length_T).reshape(-1, chunk)

    def is_same(x_NC: jax.Array) -> jax.Array:
        return x_NC[:, :, None] == x_NC[:, None, :]

    in_own_prompt_NCC = is_same(family_NC) & in_prompt_NC[:, None, :]
    sees_NCC = jnp.tril(is_same(part_NC) | in_own_prompt_NCC)

    follows_last_token_NC = part_NC == 0
    follows_prompt_NC = (family_NC == 0) & ~follows_last_token_NC

    place_C = jnp.arange(chunk)
    is_last_NC = jnp.broadcast_to(place_C == chunk - 1, part_NC.shape)
    is_last_of_prompts_NC = place_C == jnp.where(in_prompt_NC, place_C, -1).max(-1, keepdims=True)
    return Links(
        sees_NCC,
        inherits_NCJ=jnp.stack([follows_last_token_NC, follows_prompt_NC], axis=2),
        hands_on_NJC=jnp.stack([is_last_NC, is_last_of_prompts_NC], axis=1),
    )


def _at(x_T: jax.Array, places_T: jax.Array) -> jax.Array:
    return x_T.at[places_T].get(mode="fill", fill_value=0)
