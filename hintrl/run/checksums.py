"""Checksums of arrays, taken on the devices. They do not depend on the mesh, and Orbax keeps none of its own."""

from typing import Any

import jax
import jax.numpy as jnp

Checksums = list[list[int]]  # for each leaf: of its values, and of those rounded to bfloat16


def checksums_of(tree: Any) -> Checksums:
    return [[int(x) for x in pair] for pair in jax.device_get(_sums(jax.tree.leaves(tree)))]


def matches(tree: Any, stored: Checksums) -> bool:
    """The tree may have been read as bfloat16."""
    kinds = [int(leaf.dtype == jnp.bfloat16) for leaf in jax.tree.leaves(tree)]
    return all(ours[kind] == theirs[kind] for kind, ours, theirs in zip(kinds, checksums_of(tree), stored, strict=True))


@jax.jit
def _sums(leaves: list[jax.Array]) -> list[tuple[jax.Array, jax.Array]]:
    """In integers throughout, so that every kind of device agrees."""

    def pair(leaf: jax.Array) -> tuple[jax.Array, jax.Array]:
        bits = leaf.view(f"uint{8 * leaf.dtype.itemsize}").astype(jnp.uint32)
        if leaf.dtype == jnp.bfloat16:
            bits <<= 16  # as the same value in float32
        to_even = (bits >> 16) & 1
        bfloat16_bits = (bits + 0x7FFF + to_even) >> 16
        return bits.sum(), bfloat16_bits.sum()

    return [pair(leaf) for leaf in leaves]
