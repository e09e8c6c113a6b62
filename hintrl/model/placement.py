"""The copy of the weights that the sampler decodes with."""

import functools

import jax
import jax.numpy as jnp

from hintrl.model.decoder import Decoder, Params
from hintrl.parallel.hosts import everywhere


def to_move(model: Decoder, params: Params) -> Params:
    """The params that are not yet in `model`'s dtype and layout. The others need no copy."""
    shardings = model.shardings(params)
    return {
        name: w
        for name, w in params.items()
        if w.dtype != model.dtype or not w.sharding.is_equivalent_to(shardings[name], w.ndim)
    }


def place_for(model: Decoder, params: Params) -> Params:
    moving = to_move(model, params)
    return {**params, **cast(model, moving)} if moving else params


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def cast(model: Decoder, params: Params) -> Params:
    return jax.lax.with_sharding_constraint(
        {name: jnp.asarray(weight, model.dtype) for name, weight in params.items()}, model.shardings(params)
    )
