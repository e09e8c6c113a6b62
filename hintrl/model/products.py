"""Products with the weights, in the form that each kind of device computes fastest."""

import functools
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from hintrl.parallel.layout import Layout

FEW_ROWS = 128
CPU_INFO = Path("/proc/cpuinfo")


def fastest_dtype(platform: str) -> str:
    """Without instructions for bfloat16, a CPU is far slower in it than in float32."""
    if platform != "cpu" or (CPU_INFO.exists() and {"avx512_bf16", "amx_bf16"} & set(CPU_INFO.read_text().split())):
        return "bfloat16"
    return "float32"


def stored_dtype(layout: Layout, dtype: Any) -> Any:
    """To slice or write a bfloat16 array, XLA on a CPU would first widen all of it. So there it is kept as its bits."""
    return jnp.uint16 if layout.platform == "cpu" and jnp.dtype(dtype) == jnp.bfloat16 else dtype


def product(layout: Layout, x: jax.Array, matrix: jax.Array, inputs: int, dtype: Any = None) -> jax.Array:
    """Contracts the last `inputs` axes of both. The result is in `dtype`, by default theirs.

    XLA's bfloat16 product is fast on a CPU only with a float32 result, so there it is rounded afterwards.
    """
    dtype, rows, on_cpu = dtype or x.dtype, x.shape[:-inputs], layout.platform == "cpu"
    if not (on_cpu and layout.decoding and layout.mesh.size == 1 and math.prod(rows) <= FEW_ROWS):
        return _contract(inputs, jnp.float32 if on_cpu else dtype, x, matrix).astype(dtype)
    # A CPU repacks a product's right operand on every call, so the small one goes there.
    columns = x.reshape(math.prod(rows), -1).T
    y = jnp.dot(matrix.reshape(-1, len(columns)), columns, preferred_element_type=jnp.float32)
    return jax.lax.optimization_barrier(y).T.reshape(*rows, *matrix.shape[:-inputs]).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _contract(inputs: int, result: Any, x: jax.Array, matrix: jax.Array) -> jax.Array:
    """JAX's own gradient of a float32 result would multiply in float32."""
    axes = tuple(range(-inputs, 0))
    return jnp.tensordot(x, matrix, (axes, axes), preferred_element_type=result)


def _forward(inputs: int, result: Any, x: jax.Array, matrix: jax.Array) -> tuple[jax.Array, Any]:
    return _contract(inputs, result, x, matrix), (x, matrix)


def _backward(inputs: int, result: Any, kept: Any, d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, matrix = kept
    d_y, rows = d_y.astype(x.dtype), tuple(range(x.ndim - inputs))
    d_x = jnp.tensordot(d_y, matrix, matrix.ndim - inputs, preferred_element_type=result)
    d_matrix = jnp.tensordot(d_y, x, (rows, rows), preferred_element_type=result)
    return d_x.astype(x.dtype), d_matrix.astype(matrix.dtype)


_contract.defvjp(_forward, _backward)
