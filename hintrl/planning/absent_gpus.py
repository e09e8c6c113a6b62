"""GPUs that are not there, as XLA's GPU compiler takes them. It needs JAX's CUDA plug-in, but no driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

from hintrl.parallel.slices import GPUS_PER_MACHINE, Slice, is_hopper

CUDNN_VERSION = 9, 12


class Generation(NamedTuple):
    """What the compiler's cost model reads of a card. The figures are NVIDIA's, for the SXM cards."""

    compute_capability: int
    cores: int
    fpus_per_core: int
    gigahertz: float
    shared_kib: int  # on each core
    l2_mib: int


AMPERE = Generation(compute_capability=8, cores=108, fpus_per_core=64, gigahertz=1.41, shared_kib=164, l2_mib=40)
HOPPER = Generation(compute_capability=9, cores=132, fpus_per_core=128, gigahertz=1.98, shared_kib=228, l2_mib=50)


@contextmanager
def absent_gpus(hardware: Slice) -> Iterator[list[Any]]:
    """Devices to compile for. Inside the context, JAX's questions to the card and to cuDNN are answered for them."""
    generation = HOPPER if is_hopper(hardware.chip.kinds[0]) else AMPERE
    on_a_machine = min(hardware.chips, GPUS_PER_MACHINE)
    topology = topologies.get_topology_desc(
        hardware.name,
        "cuda",
        target_config=_target_config(hardware, generation),
        topology=f"{hardware.chips // on_a_machine}x1x{on_a_machine}",
    )
    major, minor = CUDNN_VERSION
    with (
        mock.patch.object(cudnn, "check_cudnn_version", lambda: 10_000 * major + 100 * minor),
        mock.patch.object(cudnn, "check_compute_capability", lambda x: float(x) <= generation.compute_capability),
    ):
        yield topology.devices


def _target_config(hardware: Slice, generation: Generation) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    chip = hardware.chip
    major, minor = CUDNN_VERSION
    extension = "feature_extension: ACCELERATED_FEATURES" if generation is HOPPER else ""
    card = {
        "name": f'"{chip.kinds[0]}"',
        "cuda_compute_capability": f"{{ major: {generation.compute_capability} {extension} }}",
        "core_count": generation.cores,
        "fpus_per_core": generation.fpus_per_core,
        "clock_rate_ghz": generation.gigahertz,
        "shared_memory_per_core": 2**10 * generation.shared_kib,
        "shared_memory_per_block_optin": 2**10 * (generation.shared_kib - 1),
        "shared_memory_per_block": 2**10 * 48,
        "l2_cache_size": 2**20 * generation.l2_mib,
        "device_memory_size": int(chip.memory),
        "memory_bandwidth": int(chip.bandwidth),
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
        "dnn_version": f'"{major}.{minor}.0"',
    }
    fields = " ".join(f"{name}: {value}" for name, value in card.items())
    return (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "{chip.kinds[0]}" '
        f"dnn_version_info {{ major: {major} minor: {minor} }}"
    )
