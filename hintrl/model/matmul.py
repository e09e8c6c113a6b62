"""Matmuls with the weights, in the form that each kind of device computes fastest."""

import contextlib
import functools
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from hintrl.model.fusion import computed_once
from hintrl.parallel.layout import Layout

FEW_ROWS = 128
FEW_BFLOAT16_ROWS = 64
WIDE_INPUT = 2048
CPU_INFO = Path("/proc/cpuinfo")


def fastest_dtype(platform: str) -> str:
    """Without instructions for bfloat16, a CPU is far slower in it than in float32."""
    if platform != "cpu":
        return "bfloat16"
    flags = set(CPU_INFO.read_text().split()) if CPU_INFO.exists() else set()
    return "bfloat16" if flags & {"avx512_bf16", "amx_bf16"} else "float32"


def full_precision(platform: str, dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """The context in which to trace a program, and its gradient, so that float32 means float32.

    Left alone, a TPU multiplies float32 arrays in bfloat16, and a GPU in TF32.
    """
    if platform != "cpu" and jnp.dtype(dtype) == jnp.float32:
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def stored_dtype(platform: str, dtype: Any) -> Any:
    """The dtype that an array is kept in.

    A CPU keeps bfloat16 as its bits, since XLA would widen all of it to slice it.
    """
    return jnp.uint16 if platform == "cpu" and jnp.dtype(dtype) == jnp.bfloat16 else dtype


def kept_as(name: str, x: jax.Array, platform: str) -> jax.Array:
    """`x`, under the name by which a rematerialisation policy keeps it, in the form that suits the device."""
    return kept_as_bits(name, x) if platform == "cpu" else checkpoint_name(x, name)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def kept_as_bits(name: str, x: jax.Array) -> jax.Array:
    """`x`, which a rematerialisation policy keeps as a CPU stores it, since a scan slices all that it has kept."""
    return x


@kept_as_bits.defjvp
def _with_tangent(name: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,) = primals
    return checkpoint_name(x.view(stored_dtype("cpu", x.dtype)), name).view(x.dtype), tangents[0]


def looked_up(layout: Layout, table: jax.Array, ids: jax.Array) -> jax.Array:
    """The table's rows. Decoding needs no gradient, so it may read them as their bits, and not widen the table."""
    if not layout.decoding:
        return table[ids]
    bits = stored_dtype(layout.platform, table.dtype)
    return computed_once(lambda table, ids: table.view(bits)[ids], table, ids).view(table.dtype)


def matmul(layout: Layout, x: jax.Array, matrix: jax.Array, inputs: int, dtype: Any = None) -> jax.Array:
    """The contraction of the last `inputs` axes of both, in `dtype`, which by default is theirs."""
    dtype = dtype or x.dtype
    if layout.platform != "cpu":
        return _contract(inputs, dtype, x, matrix)
    # XLA's bfloat16 matmul is fast on a CPU only with a float32 result, so it is rounded afterwards.
    rows = math.prod(x.shape[:-inputs])
    if layout.mesh.size > 1:
        return _contract(inputs, jnp.float32, x, matrix).astype(dtype)
    if layout.decoding and _repacking_dominates(rows, x.size // rows, x.dtype):
        return _matrix_on_the_left(inputs, x, matrix).astype(dtype)
    # A matrix with more than two axes would first be transposed.
    flat_matrix = matrix.reshape(-1, math.prod(x.shape[-inputs:]))
    if layout.decoding:  # without the barrier, XLA would keep a transposed copy of every matrix
        flat_y = jax.lax.optimization_barrier(_contract(1, jnp.float32, x.reshape(rows, -1), flat_matrix))
    else:  # an x with only two axes would get a float32 gradient
        flat_y = _contract(1, jnp.float32, x.reshape(1, rows, -1), flat_matrix)
    return flat_y.astype(dtype).reshape(*x.shape[:-inputs], *matrix.shape[:-inputs])


def _repacking_dominates(rows: int, width: int, dtype: Any) -> bool:
    """Whether `_matrix_on_the_left` is the faster form on a CPU. In bfloat16 it loses on a small model's matrices."""
    if dtype == jnp.float32:
        return rows <= FEW_ROWS
    return rows <= FEW_BFLOAT16_ROWS and width >= WIDE_INPUT


def _matrix_on_the_left(inputs: int, x: jax.Array, matrix: jax.Array) -> jax.Array:
    """The same matmul with the small operand on the right, since a CPU repacks that one on every call."""
    rows = x.shape[:-inputs]
    count = math.prod(rows)
    # If XLA saw that this operand is a transpose, it would fold that into the matmul.
    columns = computed_once(lambda x: x.T.ravel(), x.reshape(count, -1)).reshape(-1, count)
    y = jnp.dot(matrix.reshape(-1, len(columns)), columns, preferred_element_type=jnp.float32)
    y = jax.lax.optimization_barrier(y)  # else XLA swaps the operands back, to save the transpose
    return y.T.reshape(*rows, *matrix.shape[:-inputs])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _contract(inputs: int, result: Any, x: jax.Array, matrix: jax.Array) -> jax.Array:
    """A matmul with a float32 result.

    It has a gradient of its own, since JAX's gradient of a float32 result would multiply in float32.
    """
    axes = tuple(range(-inputs, 0))
    return jnp.tensordot(x, matrix, (axes, axes), preferred_element_type=result)


def _forward(inputs: int, result: Any, x: jax.Array, matrix: jax.Array) -> tuple[jax.Array, Any]:
    return _contract(inputs, result, x, matrix), (x, matrix)


def _backward(inputs: int, result: Any, kept: Any, d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, matrix = kept
    d_y = d_y.astype(x.dtype)
    rows = tuple(range(x.ndim - inputs))
    d_x = jnp.tensordot(d_y, matrix, matrix.ndim - inputs, preferred_element_type=result)
    d_matrix = jnp.tensordot(d_y, x, (rows, rows), preferred_element_type=result)
    return d_x.astype(x.dtype), d_matrix.astype(matrix.dtype)


_contract.defvjp(_forward, _backward)
