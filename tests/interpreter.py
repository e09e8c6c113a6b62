"""Runs the TPU's ragged paged kernel on a CPU."""

import contextlib
import functools
from unittest import mock

import jax.numpy as jnp
from jax.experimental import pallas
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
