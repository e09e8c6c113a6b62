"""Settings of the devices' allocators. JAX's take effect only if they are made before it first looks for devices."""

import ctypes
import functools
import os
import platform

import jax

GPU_SHARE = "0.92"  # JAX would take 75% of a card. The rest is for NCCL, cuDNN and the compiled programs
SHARE_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")  # JAX refuses to have both
# glibc's `mallopt` settings, by their numbers: map no block on its own, never trim the heap, and grow it by 64 MiB.
KEEP_FREED = {-4: 0, -1: -1, -2: 2**26}


def claim_gpu_memory() -> None:
    if not any(name in os.environ for name in SHARE_VARIABLES):
        os.environ[SHARE_VARIABLES[0]] = GPU_SHARE


def run_on_calling_thread() -> None:
    """Has a CPU's programs start on the thread that calls them. Only the main thread's arena can keep a large block."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def keep_freed_memory() -> None:
    """Has glibc reuse freed memory. On a CPU, XLA frees its temporaries after a call, and would fault them in anew."""
    if _has_glibc():
        for setting, value in KEEP_FREED.items():
            ctypes.CDLL(None).mallopt(setting, value)


def return_freed_memory() -> None:
    """Gives the system back what glibc has kept, after work that will not come again, such as loading or compiling."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


@functools.cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
