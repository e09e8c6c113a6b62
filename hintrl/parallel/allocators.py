"""Settings of the devices' allocators. JAX's take effect only if they are made before it first looks for devices."""

import ctypes
import functools
import mmap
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


@functools.cache
def keep_freed_memory() -> None:
    """Has glibc reuse freed memory. On a CPU, XLA frees its temporaries after a call, and would fault them in anew."""
    if glibc := _glibc():
        for setting, value in KEEP_FREED.items():
            glibc.mallopt(setting, value)
        _ask_for_huge_pages(glibc)


def return_freed_memory() -> None:
    """Gives the system back what glibc has kept, after work that will not come again, such as loading or compiling."""
    glibc = _glibc()
    if glibc and jax.default_backend() == "cpu":
        glibc.malloc_trim(0)
        _ask_for_huge_pages(glibc)


def _ask_for_huge_pages(glibc: ctypes.CDLL) -> None:
    """Grows the heap by addresses that take no memory until they are used, and marks those for huge pages."""
    size = _end_of_reserve(glibc) - glibc.sbrk(0)
    block = glibc.valloc(ctypes.c_size_t(size)) if size > 0 else None
    if block:
        glibc.madvise(ctypes.c_void_p(block), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        glibc.free(ctypes.c_void_p(block))


@functools.cache
def _end_of_reserve(glibc: ctypes.CDLL) -> int:
    """Half of the machine's memory beyond the heap's first end. A heap larger than the memory could not be forked."""
    return glibc.sbrk(0) + os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    glibc = ctypes.CDLL(None)
    glibc.valloc.restype = ctypes.c_void_p
    glibc.sbrk.restype = ctypes.c_void_p
    glibc.sbrk.argtypes = [ctypes.c_ssize_t]
    return glibc
