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
    hint_start, hint_end = (min(max(seam, start), end) for seam in seams[:2])
    shift = seams.tail_start - seams.hint_end
    head, tail = bare[start:hint_start], bare[hint_end + shift : end + shift] if hint_end < end else ()
    bare_U, hint_U = np.zeros((2, width), np.int32)
    bare_U[: len(head) + len(tail)], hint_U[: hint_end - hint_start] = (*head, *tail), hinted[hint_start:hint_end]
    return Pieces(bare_U, hint_U, len(head), hint_end - hint_start)


def splice(pieces: Pieces) -> jax.Array:
    """One gather from the bare and hint tokens side by side. Padding, on the right, is 0."""
    width = pieces.bare_U.shape[-1]
    head, hint, at = pieces.head_length[..., None], pieces.hint_length[..., None], jnp.arange(width)
    source = jnp.where(at < head, at, jnp.where(at < head + hint, width + at - head, at - hint))
    return jnp.take_along_axis(jnp.concatenate([pieces.bare_U, pieces.hint_U], axis=-1), source, axis=-1)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
