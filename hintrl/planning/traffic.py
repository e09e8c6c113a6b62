"""The collectives of each program: what devices send each other, and how long that takes on their links."""

import math
from typing import NamedTuple

import numpy as np

from hintrl.model.decoder import Decoder
from hintrl.parallel.slices import GPUS_PER_MACHINE, Slice
from hintrl.planning import memory

HOP_SECONDS = 1e-6  # between neighbours on a TPU's torus (jax-ml/scaling-book)
NVLINK_SECONDS = 5e-6  # these two are our assumptions, for one round of a collective
NETWORK_SECONDS = 20e-6


class Collective(NamedTuple):
    calls: float
    bytes: float  # of the array on one device, when it is whole
    devices: int  # that take part
    stride: int = 1  # how far apart they are. Those of `tensor` are neighbours
    rounds: int = 1  # an all-reduce has two: it scatters sums, and then gathers them


def bytes_sent(collectives: list[Collective]) -> float:
    return sum(one.calls * one.bytes for one in collectives if one.devices > 1)


def of_decode_step(model: Decoder, rows: float) -> list[Collective]:
    """The collectives of one decode step.

    `rows` are those of one `fsdp` shard. Their logits are dealt out by row, or gathered if rows are few.
    """
    tensor = model.layout.shape.tensor
    logits = 4 * rows * model.spec.vocab
    return [*of_prefill(model, rows), Collective(1, logits if rows < tensor else logits / tensor, tensor)]


def of_prefill(model: Decoder, tokens: float) -> list[Collective]:
    depth = model.spec.depth
    tensor = model.layout.shape.tensor
    if model.spec.heads.kv % tensor:  # each device attends for some rows, and the others gather those
        return [_sums_of_stream(model, tokens, depth + 1), Collective(2 * depth, _stream_bytes(model, tokens), tensor)]
    return [_sums_of_stream(model, tokens, 2 * depth + 1)]


def of_scoring(model: Decoder, tokens: int) -> list[Collective]:
    """A forward pass over a buffer of so many tokens on each shard."""
    fsdp, tensor = model.layout.shape
    looked_up = Collective(1, _stream_bytes(model, tokens), fsdp, tensor)  # each device has a part of every embedding
    return [*of_prefill(model, tokens), looked_up, *_weights_moved(model, layer_times=1, head_times=1)]


def of_update_pass(model: Decoder, tokens: int) -> list[Collective]:
    """The forward and the backward pass. The backward one gathers each layer again, and scatters its gradient."""
    fsdp, tensor = model.layout.shape
    recomputes_mixer = model.remat and model.remat_policy != "products"
    backward = [_sums_of_stream(model, tokens, (2 + recomputes_mixer) * model.spec.depth + 1)]
    if model.lora:
        sizes = [(weight.is_by_expert, math.prod(weight.shape)) for weight in model.trained_weights().values()]
        adapters = sum(size for is_by_expert, size in sizes if not is_by_expert)
        of_experts = sum(size for is_by_expert, size in sizes if is_by_expert) / tensor
        if of_experts:
            backward.append(Collective(3, of_experts * _item_bytes(model), fsdp, tensor))  # two gathers and a scatter
        backward += _weights_moved(model, layer_times=1, head_times=0)
        backward.append(Collective(1, adapters * _item_bytes(model), fsdp * tensor, rounds=2))
    else:
        backward += _weights_moved(model, layer_times=2, head_times=1)
        backward.append(Collective(1, _stream_bytes(model, tokens), fsdp, tensor))
    return of_scoring(model, tokens) + backward


def of_move(model: Decoder) -> list[Collective]:
    """The move of the weights from the update's mesh to decoding's: an all-to-all, and then an all-gather."""
    update = model.layout.shape
    decoding = model.layout.for_decoding().shape
    before = memory.bytes_of(memory.abstract_weights(model))
    after = memory.bytes_of(memory.abstract_weights(model.for_decoding()))
    return [
        Collective(1, before, decoding.tensor // update.tensor, update.tensor),
        Collective(1, after, round(after / before), decoding.tensor),
    ]


def seconds(collectives: list[Collective], hardware: Slice) -> float:
    """The collective's seconds at the links' full rates, with nothing else going on meanwhile."""
    total = 0.0
    for one in collectives:
        if one.devices > 1:
            rate, latency = _torus(one, hardware) if hardware.sides else _switched(one, hardware)
            from_others = one.bytes * (one.devices - 1) / one.devices
            total += one.calls * one.rounds * (from_others / rate + latency)
    return total


def _torus(collective: Collective, hardware: Slice) -> tuple[float, float]:
    """Bytes a second, and the latency. Each side that the devices span adds a link, or two if it wraps around."""
    is_whole_cubes = len(hardware.sides) == 3 and all(side % 4 == 0 for side in hardware.sides)
    links = 0
    hops = 0
    left = collective.devices
    for side in sorted(hardware.sides, reverse=True):
        spanned = min(side, left)
        left = math.ceil(left / spanned)
        if spanned > 1:
            wraps = spanned == side and (side == 16 or is_whole_cubes)
            links += 2 if wraps else 1
            hops += spanned // 2 if wraps else spanned - 1
    return links * hardware.chip.link, hops * HOP_SECONDS


def _switched(collective: Collective, hardware: Slice) -> tuple[float, float]:
    """The same for GPUs. Between machines, those that share a machine pool their ports."""
    chip = hardware.chip
    if collective.devices * collective.stride <= GPUS_PER_MACHINE:
        return chip.link, NVLINK_SECONDS
    on_one_machine = max(GPUS_PER_MACHINE // collective.stride, 1)
    return min(chip.link, on_one_machine * chip.network), NETWORK_SECONDS


def _sums_of_stream(model: Decoder, tokens: float, calls: int) -> Collective:
    """A mixer and an MLP, or its experts, each end in an all-reduce over `tensor`, as does the embedding."""
    return Collective(calls, _stream_bytes(model, tokens), model.layout.shape.tensor, rounds=2)


def _weights_moved(model: Decoder, layer_times: int, head_times: int) -> list[Collective]:
    """The collectives that move the weights: each an all-gather over `fsdp`, or a reduce-scatter of as many bytes."""
    spec = model.spec
    fsdp, tensor = model.layout.shape
    head = Collective(head_times, spec.vocab * spec.width * _item_bytes(model) / tensor, fsdp, tensor)
    collectives = [head]
    for name, weight in spec.matrices().items():
        in_layer = model.sharding_in_layer(name).shard_shape(weight.shape[1:])
        gathered = math.prod(in_layer) * fsdp * _item_bytes(model)
        collectives.append(Collective(layer_times * len(weight.layers), gathered, fsdp, tensor))
    return collectives


def _stream_bytes(model: Decoder, tokens: float) -> float:
    return tokens * model.spec.width * _item_bytes(model)


def _item_bytes(model: Decoder) -> int:
    return np.dtype(model.dtype).itemsize
