"""The copy of the weights that the sampler decodes with: in the model's dtype and layout, and layer by layer."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from hintrl.model.decoder import Decoder
from hintrl.model.matmul import stored_dtype
from hintrl.model.spec import STACKED, Params, is_in_layer, name_in_layer
from hintrl.parallel.allocators import return_freed_memory
from hintrl.parallel.hosts import everywhere


def place_for(model: Decoder, params: Params) -> Params:
    """The params as `model.read_paged` takes them. Those that are so already are not copied."""
    moving = to_be_copied(model, params)
    staying = {name: array for name, array in params.items() if name not in moving}
    return {**staying, **cast(model, moving)} if moving else staying


def move_for(model: Decoder, params: Params) -> Params:
    """What `place_for` gives, but it empties `params` as it goes, so that the model is never there twice."""
    placed: Params = {}
    while params:
        placed.update(place_for(model, dict([params.popitem()])))
        return_freed_memory()
    return placed


def to_be_copied(model: Decoder, params: Mapping[str, Any]) -> dict[str, Any]:
    """The params that are stacked, or have another dtype or layout than `model`'s."""
    shardings = model.shardings(name for name in params if not is_in_layer(name))
    return {
        name: array
        for name, array in params.items()
        if name in shardings
        if name.startswith(STACKED) or array.dtype != model.dtype or array.sharding != shardings[name]
    }


def abstract_placed(model: Decoder, params: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes and shardings of what `place_for` gives."""
    placed = {}
    for name, sharding in model.shardings(params).items():
        shape = params[name].shape
        if name.startswith(STACKED):
            one = jax.ShapeDtypeStruct(shape[1:], model.dtype, sharding=model.sharding_in_layer(name))
            placed.update({name_in_layer(name, number): one for number in model.weight(name).layers})
        else:
            placed[name] = jax.ShapeDtypeStruct(shape, model.dtype, sharding=sharding)
    return placed


@everywhere
@functools.partial(jax.jit, static_argnums=0)
def cast(model: Decoder, params: Params) -> Params:
    placed: Params = {}
    for name, array in params.items():
        array = model.layout.toward_decoding(array.astype(model.dtype), model.weight(name).axes)
        if name.startswith(STACKED):
            names = [name_in_layer(name, number) for number in model.weight(name).layers]
            shares = jnp.unstack(array.view(stored_dtype(model.layout.platform, array.dtype)))
            placed.update(zip(names, (share.view(array.dtype) for share in shares), strict=True))
        else:
            placed[name] = array
    wanted = abstract_placed(model, params)
    return {name: jax.lax.with_sharding_constraint(array, wanted[name].sharding) for name, array in placed.items()}
