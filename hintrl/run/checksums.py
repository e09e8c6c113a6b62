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
        bits = leaf.view(f"uint{8 * leaf.dtype.itemsize}").astype(jnp.uint32) << (16 * (leaf.dtype == jnp.bfloat16))
        return bits.sum(), ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).sum()

    return [pair(leaf) for leaf in leaves]
