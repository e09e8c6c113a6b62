"""The copy of the master weights that the sampler decodes with."""

import functools

import jax
import jax.numpy as jnp

from hintrl.model.decoder import Decoder, Params, param_shardings


def place_for(model: Decoder, params: Params) -> Params:
    """The params in `model`'s dtype and layout. Where they already are, no copy is made."""
    shardings = param_shardings(model.spec, model.layout)
    if all(
        w.dtype == model.dtype and w.sharding.is_equivalent_to(shardings[name], w.ndim) for name, w in params.items()
    ):
        return params
    return _cast(model, params)


@functools.partial(jax.jit, static_argnums=0)
def _cast(model: Decoder, params: Params) -> Params:
    cast = {name: jnp.asarray(weight, model.dtype) for name, weight in params.items()}
    return jax.lax.with_sharding_constraint(cast, param_shardings(model.spec, model.layout))
