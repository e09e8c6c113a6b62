"""The flags that hintrl gives the accelerators' compilers.

A flag that a compiler does not know can abort the process, so each is tried in a child first.
"""

import functools
import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from hintrl.support.logs import activity, log

# A child's compiler must not look for a cloud, or take a real device from the process that has it.
WITHOUT_DEVICES = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-16",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "HINTRL_COORDINATOR": "",
}
TRIAL_SECONDS = 60


class Compiler(NamedTuple):
    platforms: tuple[str, ...]  # its names in JAX_PLATFORMS
    packages: tuple[str, ...]  # any of which brings it
    variable: str
    flags: tuple[str, ...]
    trial: str  # a program that compiles something without a device

    @property
    def is_installed(self) -> bool:
        return any(map(importlib.util.find_spec, self.packages))

    @property
    def may_be_used(self) -> bool:
        """Whether JAX will look for this compiler's devices."""
        allowed = os.environ.get("JAX_PLATFORMS") or self.platforms[0]
        return self.is_installed and any(platform in allowed for platform in self.platforms)


TPU_TRIAL = """
import jax
from jax.experimental import topologies

device = topologies.get_topology_desc(platform="tpu", topology_name="v5e:2x2").devices[0]
x = jax.ShapeDtypeStruct((8, 128), "float32", sharding=jax.sharding.SingleDeviceSharding(device))
jax.jit(jax.numpy.negative).lower(x).compile()
"""
COMPILERS = {
    "tpu": Compiler(
        platforms=("tpu",),
        packages=("libtpu",),
        variable="LIBTPU_INIT_ARGS",
        flags=(  # with which MaxText overlaps communication and matmuls
            "--xla_tpu_enable_data_parallel_all_reduce_opt=true",
            "--xla_tpu_data_parallel_opt_different_sized_ops=true",
            "--xla_tpu_enable_async_collective_fusion=true",
            "--xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
            "--xla_tpu_enable_async_collective_fusion_multiple_steps=true",
            "--xla_tpu_overlap_compute_collective_tc=true",
            "--xla_enable_async_all_gather=true",
        ),
        trial=TPU_TRIAL,
    ),
    "gpu": Compiler(
        platforms=("cuda", "gpu"),
        packages=("jax_cuda12_plugin", "jax_cuda13_plugin"),
        variable="XLA_FLAGS",
        flags=(
            "--xla_gpu_enable_command_buffer=+COLLECTIVES",  # or each all-reduce would end a CUDA graph
            "--xla_gpu_enable_triton_gemm=false",  # XLA's own matmuls write float32 partial sums for few rows
            "--xla_gpu_dot_merger_threshold_mb=0",  # or matrices that share an input are joined for every token
            # Only process 0 caches programs. The others would wait for its share of an autotuning that it skips.
            "--xla_gpu_shard_autotuning=false",
        ),
        trial="import jax; jax.jit(jax.numpy.negative)(1.0)",
    ),
}


@functools.cache
def set_compiler_flags() -> None:
    """Adds those that work here to the user's own. They take effect only before JAX first looks for devices."""
    for compiler in COMPILERS.values():
        if compiler.may_be_used:
            os.environ[compiler.variable] = flags_for(compiler)


def flags_as_suspects(platform: str) -> str:
    """A sentence for an error that a miscompiled program could cause. It is empty for a CPU."""
    if platform not in COMPILERS:
        return ""
    variable = COMPILERS[platform].variable
    return (
        f"The compiler's flags are a suspect: {variable} is {os.environ.get(variable, '')!r}. A flag that you set "
        "there keeps your value, so try each of them turned off, and then model.attention=plain."
    )


@activity("Trying the compiler's flags")
def flags_for(compiler: Compiler) -> str:
    """The user's own flags, and those of ours that the compiler takes."""
    own = os.environ.get(compiler.variable, "")
    named = set(map(_name_of, own.split()))
    wanted = [flag for flag in compiler.flags if _name_of(flag) not in named]
    accepted = _accepted(compiler, wanted)
    if accepted != wanted:
        refused = [flag for flag in wanted if flag not in accepted]
        log.warning("These flags failed their trial with this compiler, and are not set: %s", " ".join(refused))
    return " ".join([*accepted, own]).strip()


def _name_of(flag: str) -> str:
    return flag.partition("=")[0].replace("--no", "--", 1)


def _accepted(compiler: Compiler, flags: list[str]) -> list[str]:
    if not flags or _compiles_with(compiler, flags):
        return flags
    if not _compiles_with(compiler, []):  # the trial itself does not work here, so it says nothing of any flag
        return []
    return [flag for flag in flags if _compiles_with(compiler, [flag])]


def _compiles_with(compiler: Compiler, flags: Sequence[str]) -> bool:
    environment = {**os.environ, **WITHOUT_DEVICES, compiler.variable: " ".join(flags)}
    command = [sys.executable, "-P", "-c", compiler.trial]
    try:
        return subprocess.run(command, env=environment, capture_output=True, timeout=TRIAL_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False
