"""How a part describes a weight, and how it multiplies by one."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hintrl.model.grouped.kernels import GroupedKernel
from hintrl.model.matmul import kept_as, matmul
from hintrl.parallel.layout import Layout

Params = dict[str, jax.Array]
INITIAL_STD = 0.02  # as in transformers
EXPERT = "expert"  # the logical axis of a weight that holds a matrix for each
MATMULS = "matmul"  # the name by which a rematerialisation policy keeps them


class Weight(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[str | None, ...] = ()  # logical ones, which `Layout` maps to the mesh
    inputs: int = 0  # a matrix is [out, in], and this many of its last axes are the input's
    layers: tuple[int, ...] = ()  # the numbers of those that its first axis counts, if it is a stack
    fill: float | None = None  # what a new model has in each entry; None is random
    is_adapted: bool = True  # by LoRA, if it is a matrix

    @property
    def is_by_expert(self) -> bool:
        return EXPERT in self.axes

    def initial(self, key: jax.Array) -> jax.Array:
        """The weight of a new model, in float32."""
        if self.fill is None:
            return INITIAL_STD * jax.random.normal(key, self.shape)
        return jnp.full(self.shape, self.fill, jnp.float32)


@dataclass(frozen=True)
class LayerWeights:
    """One layer's arrays, by the names that its parts gave them."""

    arrays: Params
    layout: Layout
    lora_scale: float
    grouped: GroupedKernel

    def __getitem__(self, name: str) -> jax.Array:
        return self.arrays[name]

    def times(self, name: str, x_BT: jax.Array) -> jax.Array:
        """`x` times the matrix of that name, with its adapter and its bias if it has them."""
        inputs = x_BT.ndim - 2
        y_BT = kept_as(MATMULS, matmul(self.layout, x_BT, self[name], inputs), self.layout.platform)
        if f"{name}_lora_a" in self.arrays:
            narrow_BT = matmul(self.layout, x_BT, self[f"{name}_lora_a"], inputs)
            y_BT += matmul(self.layout, self.lora_scale * narrow_BT, self[f"{name}_lora_b"], 1)
        if f"{name}_bias" in self.arrays:
            y_BT += self[f"{name}_bias"]
        return y_BT
