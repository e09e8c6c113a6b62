"""Which meshes a job's update and decoding get: those that the config sets, else those that the plan finds best."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
from ml_collections import ConfigDict

from hintrl.errors import HintRLError
from hintrl.model.parts.experts import Experts
from hintrl.model.spec import ModelSpec
from hintrl.parallel.layout import Layout, absent_layout, make_layout
from hintrl.parallel.slices import GPUS_PER_MACHINE, SLICES, Slice, slice_of
from hintrl.planning import memory
from hintrl.planning.phases import phases, sampling_phases, shapes_of
from hintrl.planning.rates import rates_of
from hintrl.planning.run_spec import RunSpec
from hintrl.planning.seconds import Timer
from hintrl.sampling.sampler import Sampler

B = TypeVar("B", bound=RunSpec)
WANTED_FREE = 0.1  # of a device's memory, for fragmentation
MOST_TENSOR = 16
MEAN_SHARE_OF_CAP = 0.25  # how long responses are taken to be, when meshes are compared
WORTH_MORE_TENSOR = 0.95  # a larger `tensor` must be this much quicker, since the estimates are rough


class Meshes(NamedTuple):
    """The update's mesh, and decoding's `tensor`, which is a multiple of the update's."""

    fsdp: int
    tensor: int
    decode_tensor: int


@dataclass(frozen=True)
class Devices:
    """The devices that a job may use, here or not."""

    kind: str
    count: int
    several_hosts: bool
    hardware: Slice | None  # None where hintrl has no figures for them
    layout: Callable[[Meshes], Layout]


def devices_here(devices: Any = None) -> Devices:
    devices = devices or jax.devices()
    return Devices(
        kind=devices[0].device_kind,
        count=len(devices),
        several_hosts=len({device.process_index for device in devices}) > 1,
        hardware=slice_of(devices[0].device_kind, len(devices)),
        layout=lambda meshes: make_layout(meshes.fsdp, meshes.tensor, devices, meshes.decode_tensor),
    )


def absent_devices(hardware: Slice) -> Devices:
    return Devices(
        kind=hardware.chip.kinds[0],
        count=hardware.chips,
        several_hosts=hardware.chips > GPUS_PER_MACHINE,  # a TPU's host has at most as many
        hardware=hardware,
        layout=lambda meshes: absent_layout(meshes.fsdp, meshes.tensor, hardware, meshes.decode_tensor),
    )


def is_automatic(config: ConfigDict) -> bool:
    return not (config.mesh.fsdp or config.mesh.tensor or config.mesh.decode_tensor)


def configured_meshes(config: ConfigDict, devices: Devices) -> Meshes:
    """The meshes that the config's keys describe. With none set, FSDP alone."""
    mesh = config.mesh
    if mesh.fsdp:
        is_pod_recipe = config.tpu in SLICES and SLICES[config.tpu].chips > 1 and devices.hardware
        takes_the_rest = devices.several_hosts or is_pod_recipe
        tensor = mesh.tensor or (max(devices.count // mesh.fsdp, 1) if takes_the_rest else 1)
    else:
        tensor = min(mesh.tensor or 1, devices.count)
    fsdp = mesh.fsdp or devices.count // tensor
    used = fsdp * tensor
    may_leave_some = mesh.fsdp and not devices.several_hosts
    if used > devices.count or (used < devices.count and not may_leave_some):
        raise HintRLError(
            f"mesh.fsdp={mesh.fsdp} and mesh.tensor={mesh.tensor} do not fit the {devices.count} device(s) found."
        )
    decode_tensor = mesh.decode_tensor or tensor
    if decode_tensor % tensor or used % decode_tensor:
        raise HintRLError(
            f"mesh.decode_tensor ({decode_tensor}) must be a multiple of the update's tensor ({tensor}), and divide "
            f"the mesh's {used} device(s)."
        )
    return Meshes(fsdp, tensor, decode_tensor)


def with_chosen_meshes(
    run: B, devices: Devices, training: bool, teacher: Callable[[], RunSpec | None] = lambda: None
) -> B:
    """The run on the meshes that suit it, unless its config sets them. `teacher` gives a local writer of hints.

    The update gets the least `tensor` that fits, and decoding the quickest that does. If nothing fits, it gets the
    meshes that come closest, for the check of memory to refuse.
    """
    if devices.count == 1 or not is_automatic(run.config):
        return run
    beside = teacher()
    peaks: list[tuple[float, B]] = []
    for rank in _ranked_meshes(run.spec, devices.count, training):
        fitting = []
        for meshes in rank:
            candidate = replace(run, layout=devices.layout(meshes))
            peak = _peak_bytes(candidate, training, beside)
            peaks.append((peak, candidate))
            if peak <= (1 - WANTED_FREE) * run.capacity:
                fitting.append(candidate)
            if fitting and not devices.hardware:  # without its rates, no mesh is known to be quicker
                return candidate
        if fitting and devices.hardware:
            return _quickest(fitting, devices.hardware, training, beside)
    return min(peaks, key=lambda pair: pair[0])[1]


def with_leanest_mesh(teacher: B, devices: Devices) -> B:
    """A local writer of hints, on the mesh that leaves the policy most room, unless the config sets one."""
    if teacher.layout.platform == "cpu" or not is_automatic(teacher.config):  # a CPU's devices share one memory
        return teacher
    within_heads = _ranked_meshes(teacher.spec, devices.count, training=False)[0]
    return replace(teacher, layout=devices.layout(within_heads[-1]))


def record_of(layout: Layout, devices: Devices) -> dict[str, Any]:
    """The choice, as a workdir stores it."""
    meshes = Meshes(*layout.shape, layout.for_decoding().shape.tensor)
    return {"device": devices.kind, "devices": devices.count, **meshes._asdict()}


def stored_meshes(config: ConfigDict, devices: Devices, record: Mapping[str, Any]) -> Meshes | None:
    """The meshes that a run had, if it resumes on as many devices of the same kind, and its config sets none."""
    is_same = (record.get("device"), record.get("devices")) == (devices.kind, devices.count)
    if not (is_same and is_automatic(config) and record["fsdp"] * record["tensor"] == devices.count):
        return None
    return Meshes(record["fsdp"], record["tensor"], record["decode_tensor"])


def _ranked_meshes(spec: ModelSpec, devices: int, training: bool) -> list[list[Meshes]]:
    """The meshes to try, in ranks. Any of one rank that fits is better than all of the next.

    A `tensor` that does not divide the key/value heads comes last: it replicates attention's weights, and its many
    small pools fill unevenly.
    """
    split = (layer.mlp.count if isinstance(layer.mlp, Experts) else layer.mlp.hidden_width for layer in spec.layers)
    most = math.gcd(devices, *split)
    tensors = [n for n in range(1, MOST_TENSOR + 1) if most % n == 0]
    ranks: dict[tuple[bool, int], list[Meshes]] = {}
    for decode_tensor in tensors:
        is_beyond_heads = spec.heads.kv % decode_tensor > 0
        for tensor in [n for n in tensors if decode_tensor % n == 0] if training else [decode_tensor]:
            rank = is_beyond_heads, tensor if training else 0
            ranks.setdefault(rank, []).append(Meshes(devices // tensor, tensor, decode_tensor))
    return [ranks[rank] for rank in sorted(ranks)]


def _peak_bytes(run: RunSpec, training: bool, teacher: RunSpec | None) -> float:
    if training:
        return max(phase.resident + phase.estimate for phase in phases(shapes_of(run, teacher)))
    sampler = Sampler(run.engine, run.paging(teacher=teacher))
    resident = memory.sampler_bytes(sampler.engine.model, sampler.paging) + run.judges_bytes
    if teacher:
        resident += memory.sampler_bytes(teacher.engine.model, teacher.paging())
    return max(phase.resident + phase.estimate for phase in sampling_phases(sampler, resident))


def _quickest(candidates: list[B], hardware: Slice, training: bool, teacher: RunSpec | None) -> B:
    best = candidates[0]
    best_seconds = _decoding_seconds(best, hardware, training, teacher)
    for candidate in candidates[1:]:
        seconds = _decoding_seconds(candidate, hardware, training, teacher)
        if seconds < WORTH_MORE_TENSOR * best_seconds:
            best = candidate
            best_seconds = seconds
    return best


def _decoding_seconds(run: RunSpec, hardware: Slice, training: bool, teacher: RunSpec | None) -> float:
    """The rough seconds of one step's decoding, without reading the cache. That takes as long on every mesh."""
    rollout = run.config.rollout
    paging = run.paging(training, teacher)
    model = run.engine.model
    mean_length = MEAN_SHARE_OF_CAP * rollout.max_new_tokens
    tokens = rollout.problems_per_step * rollout.group_size * mean_length
    rows_at_once = paging.shards * min(paging.slots, paging.pages * paging.page_tokens / mean_length)
    steps = max(rollout.max_new_tokens, tokens / rows_at_once)  # the longest row reaches the cap
    rows = tokens / steps / model.layout.batch_shards
    return steps * Timer(model, rates_of(hardware)).decode_step(rows).total
