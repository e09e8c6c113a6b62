"""Bytes on one device, from shapes. What stays resident is exact; a program's working memory is an estimate."""

import math
import os
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from hintrl.learning.batches import Batcher
from hintrl.learning.update import Rule
from hintrl.model import paged
from hintrl.model.decoder import Decoder
from hintrl.model.placement import copies_needed
from hintrl.sampling.sampler import Paging
from hintrl.sampling.shard import HEADROOM

USABLE = 0.85  # of a device's memory, which the pool may fill. The rest is for fragmentation and for error here
SMALLEST_CPU_POOL = 2**28


def capacity_here() -> float:
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / jax.local_device_count()


def bytes_of(tree: Any) -> float:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def abstract_weights(model: Decoder) -> dict[str, Any]:
    """In the model's own dtype and layout."""
    weights = model.spec.weights()
    return {
        n: jax.ShapeDtypeStruct(weights[n].shape, model.dtype, sharding=at)
        for n, at in model.shardings(weights).items()
    }


def abstract_pool(model: Decoder, paging: Paging) -> tuple[Any, ...]:
    return paged.abstract_pool(model.spec, model.layout, model.dtype, paging.pages, paging.page_tokens)


def trained_with(rule: Rule) -> dict[str, Any]:
    """The weights that the update reads."""
    model = rule.policy.model
    return {**abstract_weights(model), **rule.optimizer.abstract_params()}


def decode_copies(rule: Rule) -> dict[str, Any]:
    model = rule.policy.model
    return copies_needed(model.clone(layout=model.layout.for_decoding()), trained_with(rule))


def trainer_bytes(rule: Rule) -> float:
    """Master weights, the optimiser's state, the initial weights where anything needs them, and a teacher's own."""
    model, optimizer = rule.policy.model, rule.optimizer
    initial = abstract_weights(model) if model.lora or rule.loss.needs_initial else {}
    return bytes_of((optimizer.abstract_params(), optimizer.abstract_state(), initial, own_teacher(rule)))


def own_teacher(rule: Rule) -> dict[str, Any]:
    if rule.policy.teaching and rule.loss.teacher == "model":
        return abstract_weights(rule.policy.teaching.model)
    return rule.optimizer.abstract_params() if rule.loss.teacher_moves else {}


def pages_that_fit(model: Decoder, paging: Paging, capacity: float, taken: float) -> int:
    """No more than every slot can use, and no fewer than the longest row needs."""
    page, row = bytes_of(abstract_pool(model, replace(paging, pages=1))), paging.table_width() + 1
    room = USABLE * capacity - taken - max(prefill_bytes(model, paging), decode_bytes(model, paging))
    if model.layout.platform == "cpu":  # once the cache outweighs the weights, more rows gain little
        room = min(room, max(bytes_of(abstract_weights(model)), SMALLEST_CPU_POOL))
    return max(min(int(room // page), math.ceil(paging.slots * row / (1 - HEADROOM))), row)


def prefill_bytes(model: Decoder, paging: Paging) -> float:
    tokens = paging.prefill_pages * paging.page_tokens
    return 4 * tokens * _layer_width(model) + _one_layer_bytes(model)


def decode_bytes(model: Decoder, paging: Paging) -> float:
    """Mostly the logits, and the probabilities that a token is drawn from."""
    return 4 * paging.slots * (3 * model.spec.vocab + _layer_width(model)) + _one_layer_bytes(model)


def update_bytes(rule: Rule, batcher: Batcher) -> float:
    """One pass: its own gradient, what the layers keep, and then the larger of a layer's and the head's work."""
    model, spec, tokens = rule.policy.model, rule.policy.model.spec, batcher.packer.sizes[-1]
    size, tensor = np.dtype(model.dtype).itemsize, model.layout.mesh.shape["tensor"]
    attended = spec.heads * spec.head_width / tensor
    kept = {"nothing": 0, "attention": attended, "products": attended + _layer_width(model)}[model.remat_policy]
    layers = spec.layers * tokens * size * (spec.width + (kept if model.remat else 4 * _layer_width(model)))
    one_layer = 12 * tokens * _layer_width(model) + 2 * _one_layer_bytes(model)
    head = spec.vocab / tensor * (16 * min(rule.policy.logit_chunk, tokens) + (size + 8) * spec.width)
    if teaching := rule.policy.teaching:  # its logits, its head and its hidden states
        width = teaching.model.spec.width
        head += spec.vocab / tensor * (12 * min(rule.policy.logit_chunk, tokens) + size * width) + tokens * size * width
    masks = 6 * tokens**2 * model.splash
    groups = 48 * batcher.groups * batcher.group_size * batcher.max_new_tokens
    return bytes_of(rule.optimizer.abstract_params()) + layers + max(one_layer, head) + masks + groups


def _layer_width(model: Decoder) -> float:
    """The numbers that a layer's products give for one token, on one device."""
    spec = model.spec
    split = (spec.heads + 2 * spec.kv_heads) * spec.head_width + 2 * spec.mlp_width
    return spec.width + split / model.layout.mesh.shape["tensor"]


def _one_layer_bytes(model: Decoder) -> float:
    """In float32, and whole along `embed`."""
    weights = sum(math.prod(w.shape[1:]) for name, w in model.spec.weights().items() if name.startswith("layer_"))
    return 4 * weights / model.layout.mesh.shape["tensor"]
