"""Runs the TPU's ragged paged kernel, and Hopper's fused one, on a CPU."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams, force_gpu_interpret_mode
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu
from jax.experimental.pallas import tpu as pallas_tpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel


class LoadedBuffer:
    """The interpreter cannot reshape or bitcast a reference, so the kernel gets the buffer's value in its place."""

    def __init__(self, value):
        self.value = value
        self.dtype = value.dtype

    def reshape(self, *shape):
        return LoadedBuffer(self.value.reshape(shape))

    def bitcast(self, dtype):
        return pallas_tpu.bitcast(self.value, dtype)

    def __getitem__(self, index):
        return self.value[index]


def store_where(reference, value, mask):
    reference[...] = jnp.where(mask, value, reference[...])


@contextlib.contextmanager
def tpu_interpreter():
    wait = kernel.MultiPageAsyncCopyDescriptor.wait
    # The TPU's own interpreter calls back into Python, and on eight devices that runs out of threads and hangs.
    interpreted = functools.partial(pallas.pallas_call, interpret=True)
    with (
        mock.patch.object(kernel.MultiPageAsyncCopyDescriptor, "wait", lambda copy: LoadedBuffer(wait(copy)[...])),
        mock.patch.object(kernel.pltpu, "store", store_where),
        mock.patch.object(kernel.pl, "pallas_call", interpreted),
    ):
        yield


def wgmma_with_transposes(*, b_transforms, wgmma=gpu_callbacks.wgmma, **rest):
    """The interpreter's matmul cannot read a transposed operand, so it reads the plain one, and NumPy transposes it."""
    if not hasattr(b_transforms[-1], "permutation"):
        return wgmma(b_transforms=b_transforms, **rest)
    numpy = mock.Mock(wraps=np, matmul=lambda a, b, dtype: np.matmul(a, b.T, dtype=dtype))
    with mock.patch.object(gpu_callbacks, "np", numpy):
        return wgmma(b_transforms=b_transforms[:-1], **rest)


@contextlib.contextmanager
def gpu_interpreter():
    """Memory that no one has written reads as NaN, so a result that depends on it shows."""
    with (
        force_gpu_interpret_mode(InterpretGPUParams(uninitialized_memory="nan")),
        mock.patch.object(gpu_callbacks, "wgmma", wgmma_with_transposes),
        # The interpreter has no registers, and so no rule for their layouts.
        mock.patch.object(mosaic_gpu, "layout_cast", lambda x, layout: x),
        mock.patch.object(mosaic_gpu, "broadcasted_iota", lambda *shape, layout: jax.lax.broadcasted_iota(*shape)),
    ):
        yield
