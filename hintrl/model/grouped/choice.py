"""Which grouped kernel a device gets, and its check against the plain one."""

import jax
import jax.numpy as jnp
import numpy as np

from hintrl.errors import first_line
from hintrl.model.grouped.gpu import Triton
from hintrl.model.grouped.kernels import GroupedKernel, RaggedDot, TileLoop, grouped_matmul
from hintrl.model.grouped.tiles import tiles_for, to_rows, to_tokens
from hintrl.model.matmul import full_precision

TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}  # of the largest entry
TRIED_TOKENS = 24, 1024  # as in decoding, and with the largest tiles


def grouped_kernel_for(asked: str, platform: str) -> GroupedKernel:
    """The kernel that `model.attention` stands for."""
    if asked == "splash" or (asked == "auto" and platform == "tpu"):
        return RaggedDot()
    if asked == "cudnn" or (asked == "auto" and platform == "gpu"):
        return Triton(interpret=platform != "gpu")
    return TileLoop(platform)


def fault_of(kernel: GroupedKernel, platform: str, dtype: str, outputs: int, inputs: int) -> str:
    """How the kernel or its gradients differ from the plain one's on this device, or "" if they agree."""
    rng = np.random.default_rng(0)
    matrices_EOI = jnp.asarray(rng.standard_normal((4, outputs, inputs)), dtype)
    for tokens in TRIED_TOKENS:
        x_NI = jnp.asarray(rng.standard_normal((tokens, inputs)), dtype)
        # The first expert gets every token and the second none. A fifth is on another device.
        expert_NK = np.stack([np.zeros(tokens, np.int32), rng.integers(2, 5, tokens, np.int32)], axis=1)
        expected = _results(TileLoop(platform), platform, x_NI, matrices_EOI, expert_NK)
        try:
            found = _results(kernel, platform, x_NI, matrices_EOI, expert_NK)
        except Exception as error:  # a kernel's compiler raises all kinds
            return first_line(error)
        for ours, plain in zip(found, expected, strict=True):
            error_share = np.abs(ours - plain).max() / np.abs(plain).max()
            if not error_share <= TOLERANCE[dtype]:
                return f"it is off by {error_share:.2g} of the largest entry"
    return ""


def _results(
    kernel: GroupedKernel, platform: str, x_NI: jax.Array, matrices_EOI: jax.Array, expert_NK: np.ndarray
) -> list[np.ndarray]:
    def product(x_NI: jax.Array, matrices_EOI: jax.Array) -> jax.Array:
        tiles = tiles_for(jnp.asarray(expert_NK), len(matrices_EOI), kernel.tile(expert_NK.size / len(matrices_EOI)))
        return to_tokens(platform, grouped_matmul(kernel, to_rows(platform, x_NI, tiles), matrices_EOI, tiles), tiles)

    @jax.jit
    def with_gradients(*arrays: jax.Array) -> list[jax.Array]:
        y_NO, backward = jax.vjp(product, *arrays)
        return [y_NO, *backward(y_NO)]

    with full_precision(platform, x_NI.dtype):
        return [np.asarray(result, np.float32) for result in with_gradients(x_NI, matrices_EOI)]
