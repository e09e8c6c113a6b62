"""Reads one layer's share of a stacked weight, so that its gradient is added in place to that of the whole stack.

Scanning over the stacks would need a new gradient for each pass, beside the accumulated one. Where layers differ, it
would also keep a copy of every weight for the backward pass. So each stack comes with a *tap*, an array that passes
unchanged from layer to layer and is never read. Its cotangent is the stack's gradient so far.
"""

from typing import Any

import jax

from hintrl.model.spec import Params


@jax.custom_vjp
def share_of(stack: jax.Array, tap: jax.Array, place: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`stack[place]`, and the tap. The share's gradient goes to the tap, which started as the stack itself."""
    return jax.lax.dynamic_index_in_dim(stack, place, keepdims=False), tap


def _share_forward(stack: jax.Array, tap: jax.Array, place: jax.Array) -> tuple[Any, jax.Array]:
    return share_of.fun(stack, tap, place), place


def _share_backward(place: jax.Array, cotangents: tuple[jax.Array, jax.Array]) -> tuple[None, jax.Array, None]:
    d_share, d_tap = cotangents
    total = jax.lax.dynamic_index_in_dim(d_tap, place, keepdims=False) + d_share
    return None, jax.lax.dynamic_update_index_in_dim(d_tap, total, place, axis=0), None


share_of.defvjp(_share_forward, _share_backward)


@jax.custom_vjp
def accumulating(x: jax.Array, taps: Params, earlier: Params) -> jax.Array:
    """`x`. In the backward pass, the taps' gradients start from the `earlier` ones, and not from zero."""
    return x


def _accumulating_forward(x: jax.Array, taps: Params, earlier: Params) -> tuple[jax.Array, Params]:
    return x, earlier


def _accumulating_backward(earlier: Params, d_x: jax.Array) -> tuple[jax.Array, Params, None]:
    return d_x, earlier, None


accumulating.defvjp(_accumulating_forward, _accumulating_backward)
