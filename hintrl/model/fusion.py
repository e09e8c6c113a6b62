"""Keeps XLA's CPU compiler from fusing a computation into everything that reads it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

T = TypeVar("T")


def computed_once(function: Callable[..., T], *arrays: Any) -> T:
    """`function(*arrays)`, written to memory before anything reads it.

    XLA takes a cosine, a transpose or a lookup to be cheap, and repeats it for each element of each reader. On a CPU
    it drops an optimisation barrier before it fuses, but it does not look into a call that may not be inlined.
    """

    def as_a_call(*arrays: Any) -> T:
        return set_xla_metadata(jax.jit(function)(*arrays), inlineable="false")

    return jax.lax.platform_dependent(*arrays, cpu=as_a_call, default=function)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def split(x: jax.Array, places: tuple[int, ...], axis: int) -> list[jax.Array]:
    """`jnp.split`. Its gradient is a concatenation, into which a CPU would fuse its inputs, and then not vectorise."""
    return jnp.split(x, places, axis)


def _split_forward(x: jax.Array, places: tuple[int, ...], axis: int) -> tuple[list[jax.Array], None]:
    return jnp.split(x, places, axis), None


def _split_backward(places: tuple[int, ...], axis: int, _: None, d_parts: list[jax.Array]) -> tuple[jax.Array]:
    return (computed_once(functools.partial(jnp.concatenate, axis=axis), d_parts),)


split.defvjp(_split_forward, _split_backward)
