"""Bytes on one device, from shapes. What stays resident is exact; a program's working memory is an estimate."""

import math
import os
from typing import Any

import jax
import numpy as np

from hintrl.model import placement
from hintrl.model.attention import views
from hintrl.model.decoder import Caches, Decoder
from hintrl.model.parts.experts import Experts
from hintrl.model.parts.layer import Layer
from hintrl.model.recurrence.cached import States
from hintrl.model.recurrence.packed import CHUNK
from hintrl.sampling.inputs import Paging
from hintrl.sampling.shard import HEADROOM
from hintrl.training.batches import Batcher
from hintrl.training.state import Rule

USABLE = 0.85  # of a device's memory, which the pool may fill. The rest is for fragmentation and for error here
SMALLEST_CPU_POOL = 2**28
FEWEST_FITTED_SLOTS = 4
SEATING_SHARE = 0.5  # decoding at less than full width works on a copy of so many of the recurrent states, at most


def capacity_here() -> float:
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / jax.local_device_count()


def bytes_of(tree: Any) -> float:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def abstract_weights(model: Decoder) -> dict[str, Any]:
    """The weights' shapes and shardings, in the model's own dtype and layout."""
    weights = model.spec.weights()
    return {
        n: jax.ShapeDtypeStruct(weights[n].shape, model.dtype, sharding=at)
        for n, at in model.shardings(weights).items()
    }


def abstract_caches(model: Decoder, paging: Paging) -> Caches:
    return model.abstract_caches(paging.pages, paging.page_tokens, paging.slots)


def abstract_pool(model: Decoder, pages: int, page_tokens: int) -> jax.ShapeDtypeStruct:
    """The KV cache of one layer that has one."""
    return next(cache for cache in model.abstract_caches(pages, page_tokens) if not isinstance(cache, States))


def state_bytes(model: Decoder, slots: int) -> float:
    """The recurrent layers' states, for so many slots on each shard."""
    return bytes_of(model.abstract_caches(0, 1, slots))


def sampler_bytes(model: Decoder, paging: Paging) -> float:
    """Its weights and its caches."""
    return bytes_of((abstract_weights(model), abstract_caches(model, paging)))


def trained_with(rule: Rule) -> dict[str, Any]:
    """The weights that the update reads."""
    model = rule.policy.model
    return {**abstract_weights(model), **rule.optimizer.abstract_params()}


def decode_copies(rule: Rule) -> dict[str, Any]:
    """The arrays that decoding needs beside the trainer's own."""
    model = rule.policy.model.for_decoding()
    return placement.abstract_placed(model, placement.to_be_copied(model, trained_with(rule)))


def trainer_bytes(rule: Rule) -> float:
    """Master weights, the optimiser's state, the initial weights where anything needs them, and a guide's own."""
    model = rule.policy.model
    optimizer = rule.optimizer
    initial = abstract_weights(model) if model.lora or rule.loss.needs_initial else {}
    return bytes_of((optimizer.abstract_params(), optimizer.abstract_state(), initial, own_guide(rule)))


def own_guide(rule: Rule) -> dict[str, Any]:
    if rule.policy.guide and rule.loss.teacher == "model":
        return abstract_weights(rule.policy.guide.model)
    return rule.optimizer.abstract_params() if rule.loss.guide_moves else {}


def slots_that_fit(model: Decoder, paging: Paging, capacity: float, taken: float) -> int:
    """The paging's slots, halved until their recurrent states leave room for rows of half the greatest length."""
    row_bytes = (1 + SEATING_SHARE) * state_bytes(model, 1)
    if not row_bytes:
        return paging.slots
    row_bytes += bytes_of(model.abstract_caches(paging.table_width(), paging.page_tokens)) / 2
    slots = paging.slots
    while slots > FEWEST_FITTED_SLOTS and slots * row_bytes > USABLE * capacity - taken:
        slots //= 2
    return slots


def pages_that_fit(model: Decoder, paging: Paging, capacity: float, taken: float) -> int:
    """The KV cache's pages: no more than every slot can use, and no fewer than the longest row needs."""
    page_bytes = bytes_of(model.abstract_caches(1, paging.page_tokens))
    row_pages = paging.table_width() + 1
    room = USABLE * capacity - taken - max(prefill_bytes(model, paging), decode_bytes(model, paging))
    room -= state_bytes(model, paging.slots)
    if model.layout.platform == "cpu":  # once the cache outweighs the weights, more rows gain little
        room = min(room, max(bytes_of(abstract_weights(model)), SMALLEST_CPU_POOL))
    most_useful = math.ceil(paging.slots * row_pages / (1 - HEADROOM))
    return max(min(int(room // page_bytes), most_useful), row_pages)


def prefill_bytes(model: Decoder, paging: Paging) -> float:
    tokens = paging.prefill_pages * paging.page_tokens
    in_a_layer = 4 * tokens * _layer_width(model) + _one_layer_bytes(model)
    return in_a_layer + _pages_read_bytes(model, paging) + _chunk_states_bytes(model, paging.prefill_pages)


def decode_bytes(model: Decoder, paging: Paging) -> float:
    """Mostly the logits, and the probabilities that a token is drawn from."""
    by_slot = 4 * (3 * model.spec.vocab + _layer_width(model))
    seating = SEATING_SHARE * state_bytes(model, paging.slots)
    return paging.slots * by_slot + seating + _one_layer_bytes(model) + _pages_read_bytes(model, paging)


def update_bytes(rule: Rule, batcher: Batcher) -> float:
    """The bytes of one pass: what the layers keep, and the larger of a layer's and the head's work."""
    model = rule.policy.model
    tokens = batcher.packer.sizes[-1]
    gathered = model.packed_kernel.gathered_tokens(tokens) * _attended_width(model)
    bytes_a_number = 4 + 2 * np.dtype(model.dtype).itemsize  # it, its gradient, and one float32 step between them
    one_layer = bytes_a_number * (tokens * _layer_width(model) + gathered) + 2 * _one_layer_bytes(model)
    one_layer += _packed_states_bytes(model, tokens)
    groups = 48 * batcher.groups * batcher.group_size * batcher.max_new_tokens
    routes = rule.replayed.zeros(1).nbytes * tokens * (batcher.packer.shards + 2) if rule.replayed else 0
    return _kept_bytes(model, tokens) + max(one_layer, _head_bytes(rule, tokens)) + groups + routes


def _kept_bytes(model: Decoder, tokens: int) -> float:
    """What all layers keep for the backward pass."""
    by_policy = {
        "nothing": 0,
        "attention": _attended_width(model),
        "products": _attended_width(model) + _layer_width(model),
    }
    kept = by_policy[model.remat_policy] if model.remat else 4 * _layer_width(model)
    states = 0 if model.remat else len(model.spec.recurrences) * _packed_states_bytes(model, tokens)
    return model.spec.depth * tokens * np.dtype(model.dtype).itemsize * (model.spec.width + kept) + states


def _head_bytes(rule: Rule, tokens: int) -> float:
    """A chunk of logits, the head and its gradient. A guide adds its logits, head and hidden states."""
    model = rule.policy.model
    size = np.dtype(model.dtype).itemsize
    vocab = model.spec.vocab / model.layout.shape.tensor
    chunk = min(rule.policy.logit_chunk, tokens)
    total = vocab * (12 * chunk + (size if model.lora else size + 4) * model.spec.width)
    if rule.policy.guide:
        width = rule.policy.guide.model.spec.width
        total += vocab * (12 * chunk + size * width) + tokens * size * width
    return total


def _pages_read_bytes(model: Decoder, paging: Paging) -> float:
    """The pages that a kernel copies out of one layer's pool at once, and as much again for what it makes of them."""
    heads = views.heads_on_device(model.layout, model.spec.heads)
    copied = min(model.paged_kernel.pages_at_once(heads, paging.page_tokens), paging.slots * paging.table_width())
    return 2 * copied * bytes_of(abstract_pool(model, 1, paging.page_tokens))


def _chunk_states_bytes(model: Decoder, chunks: float) -> float:
    """One recurrent layer's state after each of so many chunks."""
    return chunks * state_bytes(model, 1) / max(len(model.spec.recurrences), 1)


def _packed_states_bytes(model: Decoder, tokens: int) -> float:
    """Two states pass along a buffer. The gradient keeps them for each chunk, and about twice as much beside."""
    return 3 * _chunk_states_bytes(model, 2 * tokens / CHUNK)


def _attended_width(model: Decoder) -> float:
    return math.prod(model.spec.heads) / model.layout.shape.tensor


def _layer_width(model: Decoder) -> float:
    """The most numbers that a layer's matmuls give for one token, on one device."""

    def on_device(layer: Layer) -> float:
        matrices = [weight for weight in layer.weights().values() if weight.inputs and not weight.is_by_expert]
        widening = sum(math.prod(weight.shape[:-1]) for weight in matrices if weight.axes[-1] == "embed")
        in_experts = 0.0
        if isinstance(layer.mlp, Experts):  # a device has room for all choices, since all might be its own experts
            in_experts = layer.mlp.chosen * (2 * layer.mlp.hidden_width + layer.mlp.width)
        return widening / model.layout.shape.tensor + in_experts

    return model.spec.width + max(map(on_device, set(model.spec.layers)))


def _one_layer_bytes(model: Decoder) -> float:
    """The bytes of the largest layer, in float32, and whole along `embed`."""
    counts = [sum(math.prod(weight.shape) for weight in layer.weights().values()) for layer in set(model.spec.layers)]
    return 4 * max(counts) / model.layout.shape.tensor
