"""One table from logical axes to mesh axes, for training and for decoding."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from hintrl.errors import HintRLError
from hintrl.parallel.slices import Slice

Axes = Sequence[str | None]

TRAINING = {"batch": "fsdp", "embed": "fsdp", "vocab": "tensor", "kv_heads": "tensor", "mlp": "tensor"}
# Weights are whole along `embed`, so that no token has to gather them.
DECODING = {axis: mesh_axis for axis, mesh_axis in TRAINING.items() if axis != "embed"}


@dataclass(frozen=True)
class Layout:
    mesh: Any  # a Mesh, or an AbstractMesh for a slice that is not there
    decoding: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Another host builds the same mesh from its shape."""
        return _rebuild, (*self.mesh.shape.values(), self.decoding)

    @property
    def batch_shards(self) -> int:
        return self.mesh.shape["fsdp"]

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform if isinstance(self.mesh, Mesh) else self.mesh.abstract_device.platform

    def for_decoding(self) -> "Layout":
        return replace(self, decoding=True)

    def sharding(self, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding:
        """Axes that are not named, or that the mesh does not divide, are replicated.

        Where there are too few key/value heads for `tensor`, it splits their batch instead.
        """
        table = DECODING if self.decoding else TRAINING
        sizes = dict(zip(axes, shape, strict=False))
        spec: list[Any] = []
        for axis, size in zip(axes, shape, strict=False):
            wanted = [table[axis]] if axis in table else []
            if axis == "batch" and sizes.get("kv_heads", 0) % self.mesh.shape["tensor"] and size % self.mesh.size == 0:
                wanted.append("tensor")
            used = tuple(name for name in wanted if self.mesh.shape[name] > 1)
            divides = used and size % math.prod(self.mesh.shape[name] for name in used) == 0
            spec.append((used if len(used) > 1 else used[0]) if divides else None)
        while spec and spec[-1] is None:  # jit would compile again for another spelling of one sharding
            spec.pop()
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def constrain(self, array: jax.Array, *axes: str | None) -> jax.Array:
        return jax.lax.with_sharding_constraint(array, self.sharding(axes, array.shape))

    def replicate(self, array: Any) -> jax.Array:
        """For an array that every host has. `device_put` would compare their copies."""
        if isinstance(array, jax.Array):
            return array
        return jax.make_array_from_callback(array.shape, self.sharding(), lambda _: array)


def make_layout(fsdp: int = 0, tensor: int = 1, devices: Sequence[Any] = ()) -> Layout:
    devices = devices or jax.devices()
    shape = _mesh_shape(fsdp, tensor, len(devices), several_hosts=len({d.process_index for d in devices}) > 1)
    # 2 x 8 on a 4 x 4 torus has to split a physical axis.
    grid = mesh_utils.create_device_mesh(shape, devices[: math.prod(shape)], allow_split_physical_axes=True)
    return Layout(Mesh(grid, ("fsdp", "tensor"), axis_types=(AxisType.Auto,) * 2))


def absent_layout(fsdp: int, tensor: int, tpu: Slice) -> Layout:
    """For shapes and for lowering. It starts no backend."""
    shape = _mesh_shape(fsdp, tensor, tpu.chips, tpu.chips > 8)
    device = AbstractDevice(tpu.chip.kinds[0], 1, "tpu")
    return Layout(AbstractMesh(shape, ("fsdp", "tensor"), (AxisType.Auto,) * 2, abstract_device=device))


def _mesh_shape(fsdp: int, tensor: int, devices: int, several_hosts: bool) -> tuple[int, int]:
    """`fsdp=0` takes every device that `tensor` leaves, and lowers `tensor` to the number of devices."""
    tensor = tensor if fsdp else min(tensor, devices)
    shape = (fsdp or devices // tensor, tensor)
    if math.prod(shape) > devices or (math.prod(shape) < devices and (not fsdp or several_hosts)):
        raise HintRLError(f"mesh.fsdp={fsdp} and mesh.tensor={tensor} do not fit the {devices} device(s) found.")
    return shape


@functools.cache
def _rebuild(fsdp: int, tensor: int, decoding: bool) -> Layout:
    return replace(make_layout(fsdp, tensor), decoding=decoding)
