"""The rates that hintrl's programs are taken to reach on one device.

`benchmarks/published_runs.py` fits the accelerators' shares, and `benchmarks/plan_cpu.py` holds a CPU's to real runs.
"""

import time
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model.decoder import Decoder
from hintrl.model.matmul import matmul
from hintrl.parallel.slices import Slice

TIMED_WEIGHTS = 2**26  # more than a CPU's caches hold
TIMED_COLUMNS = 4096
TRIES = 50


class Peak(NamedTuple):
    flops: float
    bandwidth: float


class Shares(NamedTuple):
    """The shares of a device's peak rates that each kind of work reaches."""

    matmuls: float  # of its FLOP/s, in prefill and in the update
    decode_matmuls: float
    weights: float  # of its bandwidth, as a decode step reads them
    cache: float
    optimizer: float
    spread: float  # a real run should take between the estimate divided by this, and multiplied by it
    launch_seconds: float = 0.0  # of a kernel. A TPU runs a whole program as one


ON_TPU = Shares(matmuls=0.61, decode_matmuls=0.61, weights=0.87, cache=0.35, optimizer=0.87, spread=1.4)
ON_GPU = ON_TPU._replace(cache=0.87, launch_seconds=2e-6)  # that is assumed, for a kernel in a CUDA graph
# A CPU's peak is timed on the model's own matmuls, and decoding keeps up with it.
ON_CPU = Shares(matmuls=0.5, decode_matmuls=1.0, weights=1.0, cache=1.0, optimizer=0.7, spread=1.3)


class Rates(NamedTuple):
    peak: Peak
    shares: Shares
    hardware: Slice | None = None  # for its links. Without it, communication takes no time

    @property
    def flops(self) -> float:
        return self.peak.flops * self.shares.matmuls

    @property
    def decode_flops(self) -> float:
        return self.peak.flops * self.shares.decode_matmuls

    @property
    def weight_bytes(self) -> float:
        return self.peak.bandwidth * self.shares.weights

    @property
    def cache_bytes(self) -> float:
        return self.peak.bandwidth * self.shares.cache

    @property
    def optimizer_bytes(self) -> float:
        return self.peak.bandwidth * self.shares.optimizer


def rates_of(hardware: Slice) -> Rates:
    chip = hardware.chip
    return Rates(Peak(chip.flops, chip.bandwidth), ON_TPU if chip.platform == "tpu" else ON_GPU, hardware)


def peak_here(model: Decoder) -> Peak:
    """This device's peak rates, timed on the model's own matmuls: with many rows for FLOP/s, and few for bandwidth."""
    width = model.spec.width
    layout = model.layout.for_decoding()
    multiply = jax.jit(lambda x, matrices: [matmul(layout, x, matrix, 1) for matrix in matrices])
    matrices = [
        jnp.ones((TIMED_COLUMNS, width), model.dtype) for _ in range(TIMED_WEIGHTS // TIMED_COLUMNS // width + 1)
    ]

    def seconds_each(rows: int, count: int) -> float:
        """The quickest of several tries, since other work on the machine can only slow one."""
        x = jnp.ones((rows, width), model.dtype)
        times = []
        for _ in range(TRIES):
            started = time.perf_counter()
            jax.block_until_ready(multiply(x, matrices[:count]))
            times.append(time.perf_counter() - started)
        return min(times) / len(matrices[:count])

    return Peak(
        flops=2 * 1024 * matrices[0].size / seconds_each(rows=1024, count=4),
        bandwidth=matrices[0].nbytes / seconds_each(rows=8, count=len(matrices)),
    )
