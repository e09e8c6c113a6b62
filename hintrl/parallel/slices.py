"""TPU slices and machines of GPUs, with the rates that their makers publish."""

import re
from typing import NamedTuple

from hintrl.errors import HintRLError, suggest
from hintrl.parallel.allocators import GPU_SHARE

GIB = 2**30
GPUS_PER_MACHINE = 8


class Chip(NamedTuple):
    platform: str
    memory: float  # bytes that a program can use
    flops: float  # bfloat16, a second
    bandwidth: float  # of its memory, bytes a second
    link: float  # bytes a second, one way: to one neighbour on a TPU's torus, or through a GPU's NVLink
    kinds: tuple[str, ...]  # JAX's device_kind
    network: float = 0.0  # a GPU's bytes a second to other machines, with one InfiniBand port for each GPU


class Slice(NamedTuple):
    name: str
    chip: Chip
    chips: int
    sides: tuple[int, ...] = ()  # of a TPU's torus

    @property
    def topology(self) -> str:
        """The slice's topology, as the TPU compiler names it."""
        return f"{self.name.partition('-')[0]}:{'x'.join(map(str, self.sides))}"


def _gpu(gib: float, flops: float, bandwidth: float, link: float, network: float, kind: str) -> Chip:
    return Chip("gpu", float(GPU_SHARE) * gib * GIB, flops, bandwidth, link, (kind,), network)


CHIPS = {
    "v5e": Chip("tpu", 15.75 * GIB, 197e12, 819e9, 45e9, ("TPU v5 lite", "TPU v5e")),
    "v6e": Chip("tpu", 31.24 * GIB, 918e12, 1640e9, 90e9, ("TPU v6 lite", "TPU v6e")),
    "v5p": Chip("tpu", 95 * GIB, 459e12, 2765e9, 90e9, ("TPU v5", "TPU v5p")),
    "v4": Chip("tpu", 30.75 * GIB, 275e12, 1200e9, 45e9, ("TPU v4",)),
    "a100_40gb": _gpu(39, 312e12, 1555e9, 300e9, 25e9, "NVIDIA A100-SXM4-40GB"),
    "a100": _gpu(79, 312e12, 2039e9, 300e9, 25e9, "NVIDIA A100-SXM4-80GB"),
    "h100": _gpu(79, 989e12, 3350e9, 450e9, 50e9, "NVIDIA H100 80GB HBM3"),
    "h200": _gpu(139, 989e12, 4800e9, 450e9, 50e9, "NVIDIA H200"),
}
_GRIDS = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}
_CUBES = {4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4), 64: (4, 4, 4), 128: (4, 4, 8)}
_GPU_COUNTS = (1, 2, 4, *range(GPUS_PER_MACHINE, 257, GPUS_PER_MACHINE))


def _slices_of(name: str) -> list[Slice]:
    chip = CHIPS[name]
    if chip.platform == "gpu":
        return [Slice(f"{name}-{count}", chip, count) for count in _GPU_COUNTS]
    if name in ("v5e", "v6e"):
        return [Slice(f"{name}-{count}", chip, count, sides) for count, sides in _GRIDS.items()]
    return [Slice(f"{name}-{2 * count}", chip, count, sides) for count, sides in _CUBES.items()]  # named by their cores


SLICES = {one.name: one for name in CHIPS for one in _slices_of(name)}


def find_slice(name: str) -> Slice:
    name = name.lower().replace("v5litepod", "v5e")
    if name not in SLICES:
        raise HintRLError(
            f"Name a TPU slice or some GPUs, as in --hardware=v5e-16 or h100-8, or this machine with --hardware=cpu: "
            f"{name!r} is none. {suggest(name, SLICES)}"
        )
    return SLICES[name]


def slice_of(device_kind: str, count: int) -> Slice | None:
    """The slice that so many devices of that kind are, if it is known."""
    return next((one for one in SLICES.values() if device_kind in one.chip.kinds and one.chips == count), None)


def is_hopper(device_kind: str) -> bool:
    """Whether a device is an H100, an H200, a GH200 or another card of that generation."""
    return bool(re.search(r"NVIDIA G?H\d", device_kind))


def peak_flops(device_kind: str) -> float | None:
    return next((chip.flops for chip in CHIPS.values() if device_kind in chip.kinds), None)
