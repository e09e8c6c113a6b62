"""The copy of the weights that the sampler decodes with."""

import functools
from typing import Any

import jax

from hintrl.model.decoder import Decoder
from hintrl.model.products import stored_dtype
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere


def copies_needed(model: Decoder, params: dict[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
    """What the params become that are not yet in `model`'s dtype and layout. The others need no copy."""
    copies = {}
    for name, sharding in model.shardings(params).items():
        w, dtype = params[name], _dtype_of(model, name)
        if w.dtype != dtype or w.sharding != sharding:
            copies[name] = jax.ShapeDtypeStruct(w.shape, dtype, sharding=sharding)
    return copies


def place_for(model: Decoder, params: Params) -> Params:
    moving = {name: params[name] for name in copies_needed(model, params)}
    return {**params, **cast(model, moving)} if moving else params


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def cast(model: Decoder, params: Params) -> Params:
    def stored(name: str) -> jax.Array:
        return params[name].astype(model.dtype).view(_dtype_of(model, name))

    return jax.lax.with_sharding_constraint({name: stored(name) for name in params}, model.shardings(params))


def _dtype_of(model: Decoder, name: str) -> Any:
    return stored_dtype(model.layout, model.dtype) if name.startswith("layer_") else model.dtype
