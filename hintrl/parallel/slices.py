"""TPU chips and slices, as Google's documentation gives them."""

from typing import NamedTuple

from hintrl.errors import HintRLError, suggest

GIB = 2**30


class Chip(NamedTuple):
    memory: float  # bytes that a program can use
    flops: float  # bfloat16, a second
    bandwidth: float  # of its memory, bytes a second
    kinds: tuple[str, ...]  # JAX's device_kind


class Slice(NamedTuple):
    name: str
    chip: Chip
    chips: int
    topology: str


CHIPS = {
    "v5e": Chip(15.75 * GIB, 197e12, 819e9, ("TPU v5 lite", "TPU v5e")),
    "v6e": Chip(31.24 * GIB, 918e12, 1640e9, ("TPU v6 lite", "TPU v6e")),
    "v5p": Chip(95 * GIB, 459e12, 2765e9, ("TPU v5", "TPU v5p")),
    "v4": Chip(30.75 * GIB, 275e12, 1200e9, ("TPU v4",)),
}
_GRIDS = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBES = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8"}
SLICES = {
    one.name: one
    for one in [
        *(Slice(f"{v}-{n}", CHIPS[v], n, f"{v}:{grid}") for v in ("v5e", "v6e") for n, grid in _GRIDS.items()),
        # These are named by their cores.
        *(Slice(f"{v}-{2 * n}", CHIPS[v], n, f"{v}:{cube}") for v in ("v5p", "v4") for n, cube in _CUBES.items()),
    ]
}


def find_slice(name: str) -> Slice:
    if (name := name.replace("v5litepod", "v5e")) not in SLICES:
        raise HintRLError(
            f"Name a slice with --tpu, or this machine with --tpu=cpu: {name!r} is none. {suggest(name, SLICES)}"
        )
    return SLICES[name]


def peak_flops(device_kind: str) -> float | None:
    return next((chip.flops for chip in CHIPS.values() if device_kind in chip.kinds), None)
