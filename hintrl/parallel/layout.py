"""How arrays lie on the devices, in the update and in decoding.

Each phase has its own mesh of `fsdp` x `tensor` devices. Both are views of one JAX mesh, whose middle axis, `either`,
is part of `fsdp` in the update and of `tensor` in decoding. So one program can move the weights between them.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax.experimental import mesh_utils
from jax.experimental.layout import Layout as MemoryLayout
from jax.experimental.layout import with_layout_constraint
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from hintrl.parallel.slices import Slice

Axes = Sequence[str | None]

MESH_AXES = ("fsdp", "either", "tensor")
AXIS_TYPES = (AxisType.Auto,) * len(MESH_AXES)
SPLIT_BY_TENSOR = ("vocab", "kv_heads", "mlp", "own_experts")


class MeshShape(NamedTuple):
    fsdp: int  # devices that split the batch, and in the update the weights too
    tensor: int  # devices that split each matmul

    def __str__(self) -> str:
        return f"fsdp {self.fsdp} x tensor {self.tensor}"


@dataclass(frozen=True)
class Layout:
    mesh: Any  # a Mesh, or an AbstractMesh for a slice that is not there
    decoding: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Another host builds the same mesh from its shape."""
        return _rebuild, (*self.mesh.shape.values(), self.decoding)

    @property
    def shape(self) -> MeshShape:
        """The shape of this phase's mesh."""
        return MeshShape(self._count(self._fsdp_axes), self._count(self._tensor_axes))

    @property
    def batch_shards(self) -> int:
        return self.shape.fsdp

    @property
    def platform(self) -> str:
        return self._device.platform

    @property
    def device_kind(self) -> str:
        return self._device.device_kind

    def for_decoding(self) -> "Layout":
        return replace(self, decoding=True)

    def sharding(self, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding:
        """An array's sharding, from its logical axes. Those that the mesh does not divide are replicated."""
        sizes = dict(zip(axes, shape, strict=False))
        spec: list[Any] = []
        for axis, size in zip(axes, shape, strict=False):
            used = tuple(name for name in self._mesh_axes_for(axis, sizes) if self.mesh.shape[name] > 1)
            divides = used and size % self._count(used) == 0
            spec.append((used if len(used) > 1 else used[0]) if divides else None)
        while spec and spec[-1] is None:  # jit would compile again for another spelling of one sharding
            spec.pop()
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def constrain(self, array: jax.Array, *axes: str | None) -> jax.Array:
        return jax.lax.with_sharding_constraint(array, self.sharding(axes, array.shape))

    def gathered(self, weight: jax.Array, axes: Axes) -> jax.Array:
        """The weight, split by `tensor` alone. Otherwise XLA may move the activations, or move it before its cast."""
        weight = self.constrain(weight, *axes)
        whole: dict[str | None, str | None] = {"embed": None, "expert": "own_experts"}
        return self.constrain(weight, *(whole.get(axis, axis) for axis in axes))

    def row_major(self, share: jax.Array, axes: Axes) -> jax.Array:
        """A layer's share of a stack, in the stack's order. A GPU would transpose the stack to suit the all-gather."""
        if self.platform != "gpu" or self.batch_shards == 1 or self.decoding:
            return share
        spec = self.sharding(axes, share.shape).spec
        order = MemoryLayout(tuple(range(share.ndim)))
        # On each device, since XLA would gather an array to constrain its layout.
        constrain = functools.partial(with_layout_constraint, layouts=order)
        return jax.shard_map(constrain, mesh=self.mesh, in_specs=spec, out_specs=spec)(share)

    def toward_decoding(self, weight: jax.Array, axes: Axes) -> jax.Array:
        """A weight of the update, split by decoding's `tensor` too. Without this step, XLA gathers all of it first."""
        if self.mesh.shape["either"] == 1 or self._deals_out_experts(dict(zip(axes, weight.shape, strict=False))):
            return weight
        weight = replace(self, decoding=False).constrain(weight, *axes)
        split_by_fsdp = ["batch" if axis == "embed" else axis for axis in axes]
        return self.for_decoding().constrain(weight, *split_by_fsdp)

    def replicate(self, array: Any) -> jax.Array:
        """Puts an array that every host has on all devices. `device_put` would compare their copies."""
        if isinstance(array, jax.Array):
            return array
        return jax.make_array_from_callback(array.shape, self.sharding(), lambda _: array)

    def _mesh_axes_for(self, axis: str | None, sizes: dict[str | None, int]) -> tuple[str, ...]:
        if axis in SPLIT_BY_TENSOR:
            return self._tensor_axes
        deals_out_experts = not self.decoding and self._deals_out_experts(sizes)
        if axis == "expert":  # in this order, the update and decoding each gather neighbouring experts
            return MESH_AXES[::-1] if deals_out_experts else self._tensor_axes
        if axis == "embed":  # in decoding, weights are whole along it, so that no token has to gather them
            return () if self.decoding or deals_out_experts else self._fsdp_axes
        if axis not in ("batch", "rows"):
            return ()
        # `tensor` splits `rows` too, and the batch of key/value heads that are too few for it.
        wants_all = axis == "rows" or sizes.get("kv_heads", 0) % self.shape.tensor
        if wants_all and sizes[axis] % self.mesh.size == 0:
            return self._fsdp_axes + self._tensor_axes
        return self._fsdp_axes

    def _deals_out_experts(self, sizes: dict[str | None, int]) -> bool:
        """Whether each device stores whole experts. Gathered along `embed`, they would have to be transposed."""
        return "expert" in sizes and sizes["expert"] % self.mesh.size == 0

    @property
    def _device(self) -> Any:
        return self.mesh.devices.flat[0] if isinstance(self.mesh, Mesh) else self.mesh.abstract_device

    @property
    def _fsdp_axes(self) -> tuple[str, ...]:
        return ("fsdp",) if self.decoding else ("fsdp", "either")

    @property
    def _tensor_axes(self) -> tuple[str, ...]:
        return ("tensor", "either") if self.decoding else ("tensor",)

    def _count(self, names: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[name] for name in names)


def make_layout(fsdp: int = 0, tensor: int = 1, devices: Sequence[Any] = (), decode_tensor: int = 0) -> Layout:
    """The layout whose update has that mesh. `fsdp=0` takes every device, and `decode_tensor=0` is `tensor`."""
    devices = devices or jax.devices()
    shape = _axis_sizes(fsdp or len(devices) // tensor, tensor, decode_tensor)
    # Decoding waits for the network most often, so its devices are the neighbours. 2 x 8 splits an axis of a 4 x 4.
    decoding = shape[0], shape[1] * shape[2]
    grid = mesh_utils.create_device_mesh(decoding, devices[: math.prod(shape)], allow_split_physical_axes=True)
    return Layout(Mesh(grid.reshape(shape), MESH_AXES, axis_types=AXIS_TYPES))


def absent_layout(fsdp: int, tensor: int, hardware: Slice, decode_tensor: int = 0) -> Layout:
    """The layout that `make_layout` would give on absent devices, for shapes and for lowering. It starts no backend."""
    device = AbstractDevice(hardware.chip.kinds[0], 1, hardware.chip.platform)
    return Layout(AbstractMesh(_axis_sizes(fsdp, tensor, decode_tensor), MESH_AXES, AXIS_TYPES, abstract_device=device))


def _axis_sizes(fsdp: int, tensor: int, decode_tensor: int) -> tuple[int, int, int]:
    either = (decode_tensor or tensor) // tensor
    return fsdp // either, either, tensor


@functools.cache
def _rebuild(fsdp: int, either: int, tensor: int, decoding: bool) -> Layout:
    return replace(make_layout(fsdp * either, tensor, decode_tensor=either * tensor), decoding=decoding)
