"""Keeps XLA's CPU compiler from fusing a computation into everything that reads it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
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
