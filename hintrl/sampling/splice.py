"""Builds hinted prompts on the device, as head + hint + tail of the bare prompt's tokens, a page at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Seams(NamedTuple):
    """Where the hint starts and ends in the hinted prompt, and where the tail after it starts in the bare one."""

    hint_start: int
    hint_end: int
    tail_start: int


class Pieces(NamedTuple):
    """For each page of U tokens: its share of the head and the tail, end to end, and its share of the hint."""

    bare_U: Any
    hint_U: Any
    head_length: Any
    hint_length: Any


def find_seams(bare: Sequence[int], hinted: Sequence[int]) -> Seams:
    """The hint is whatever lies between the common head and tail.

    So it includes the tokens that change at its edges, and the result equals the hinted prompt tokenised whole.
    """
    head = _common_length(bare, hinted)
    tail = _common_length(bare[head:][::-1], hinted[head:][::-1])
    return Seams(head, len(hinted) - tail, len(bare) - tail)


def cut(bare: Sequence[int], hinted: Sequence[int], seams: Seams, start: int, end: int, width: int) -> Pieces:
    """The pieces of `hinted[start:end]`, padded to `width`."""
    hint_start = min(max(seams.hint_start, start), end)
    hint_end = min(max(seams.hint_end, start), end)
    to_bare = seams.tail_start - seams.hint_end  # from a place in the hinted prompt's tail
    head = bare[start:hint_start]
    hint = hinted[hint_start:hint_end]
    tail = bare[hint_end + to_bare : end + to_bare] if hint_end < end else ()

    bare_U = np.zeros(width, np.int32)
    bare_U[: len(head) + len(tail)] = (*head, *tail)
    hint_U = np.zeros(width, np.int32)
    hint_U[: len(hint)] = hint
    return Pieces(bare_U, hint_U, len(head), len(hint))


def splice(pieces: Pieces) -> jax.Array:
    """The pages' tokens, by one gather from the bare and the hint tokens side by side. Padding, on the right, is 0."""
    width = pieces.bare_U.shape[-1]
    place_U = jnp.arange(width)
    head_length = pieces.head_length[..., None]
    hint_length = pieces.hint_length[..., None]
    in_head_U = place_U < head_length
    in_hint_U = place_U < head_length + hint_length
    source_U = jnp.where(in_hint_U, width + place_U - head_length, place_U - hint_length)
    source_U = jnp.where(in_head_U, place_U, source_U)
    return jnp.take_along_axis(jnp.concatenate([pieces.bare_U, pieces.hint_U], axis=-1), source_U, axis=-1)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return place
    return min(len(first), len(second))
