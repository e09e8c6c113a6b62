"""The rates that hintrl's programs are taken to reach on one device.

`benchmarks/published_runs.py` fits the accelerators' shares, and `benchmarks/plan_cpu.py` holds a CPU's to real runs.
"""

import statistics
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model.decoder import Decoder
from hintrl.model.products import product
from hintrl.parallel.slices import Slice


class Peak(NamedTuple):
    flops: float
    bandwidth: float


class Shares(NamedTuple):
    """Of a device's peak."""

    products: float  # of its FLOP/s, in prefill and in the update
    decode_products: float
    weights: float  # of its bandwidth, as a decode step reads them
    cache: float
    optimizer: float
    spread: float  # a real run should take between the estimate divided by this, and multiplied by it


ON_TPU = Shares(products=0.61, decode_products=0.61, weights=0.87, cache=0.35, optimizer=0.87, spread=1.4)
ON_GPU = ON_TPU._replace(cache=0.87)
ON_CPU = Shares(products=0.5, decode_products=0.5, weights=0.9, cache=0.2, optimizer=0.5, spread=1.3)


class Rates(NamedTuple):
    peak: Peak
    shares: Shares
    hardware: Slice | None = None  # for its links. Without it, communication takes no time

    @property
    def flops(self) -> float:
        return self.peak.flops * self.shares.products

    @property
    def decode_flops(self) -> float:
        return self.peak.flops * self.shares.decode_products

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
    """This device's, measured on the model's own kind of product: with many rows for FLOP/s, and four for bandwidth."""
    width = model.spec.width
    multiply = jax.jit(lambda x, matrix: product(model.layout.for_decoding(), x, matrix, 1))

    def timed(rows: int, columns: int) -> float:
        x = jnp.ones((rows, width), model.dtype)
        matrix = jnp.ones((columns, width), model.dtype)
        times = []
        for _ in range(16):
            started = time.perf_counter()
            multiply(x, matrix).block_until_ready()
            times.append(time.perf_counter() - started)
        return statistics.median(times[1:])

    beyond_any_cache = 2**26 // width
    return Peak(
        flops=2 * 1024 * 4096 * width / timed(1024, 4096),
        bandwidth=beyond_any_cache * width * jnp.dtype(model.dtype).itemsize / timed(4, beyond_any_cache),
    )
