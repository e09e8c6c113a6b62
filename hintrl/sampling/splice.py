"""Builds hinted prompts on the device, as head + hint + tail of the bare prompt's tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Pieces(NamedTuple):
    bare_PU: np.ndarray
    hint_PU: np.ndarray
    head_length_P: np.ndarray
    hint_length_P: np.ndarray
    tail_start_P: np.ndarray  # where the tail begins in the bare prompt
    length_P: np.ndarray


def cut(pairs: Sequence[tuple[Sequence[int], Sequence[int]]], count: int, width: int) -> Pieces:
    """Pieces for (bare, hinted) token pairs, padded to `count` prompts of `width` tokens.

    The hint's piece is whatever lies between the common head and tail, so it includes the tokens
    that change at its seams and the result equals the hinted prompt tokenised whole.
    """
    bare_PU, hint_PU = np.zeros((2, count, width), np.int32)
    sizes = np.zeros((4, count), np.int32)
    for row, (bare, hinted) in enumerate(pairs):
        head = _common_length(bare, hinted)
        tail = _common_length(bare[head:][::-1], hinted[head:][::-1])
        hint = hinted[head : len(hinted) - tail]
        bare_PU[row, : len(bare)] = bare
        hint_PU[row, : len(hint)] = hint
        sizes[:, row] = head, len(hint), len(bare) - tail, len(hinted)
    return Pieces(bare_PU, hint_PU, *sizes)


def splice(pieces: Pieces) -> jax.Array:
    """One gather from the bare and hint tokens side by side. Padding, on the right, is 0."""
    width = pieces.bare_PU.shape[1]
    head, hint, tail_start, length = (size[:, None] for size in pieces[2:])
    at = jnp.arange(width)
    source = jnp.where(at < head, at, jnp.where(at < head + hint, width + at - head, tail_start + at - head - hint))
    both = jnp.concatenate([pieces.bare_PU, pieces.hint_PU], axis=1)
    return jnp.where(at < length, jnp.take_along_axis(both, source, axis=1, mode="clip"), 0)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
