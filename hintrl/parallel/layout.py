"""One table from logical axes to mesh axes, for training and for decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from hintrl.errors import HintRLError

Axes = Sequence[str | None]

TRAINING = {"batch": "fsdp", "embed": "fsdp", "vocab": "tensor", "kv_heads": "tensor", "mlp": "tensor"}
# Weights are whole along `embed`, so that no token has to gather them.
DECODING = {axis: mesh_axis for axis, mesh_axis in TRAINING.items() if axis != "embed"}


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    decoding: bool = False

    @property
    def batch_shards(self) -> int:
        return self.mesh.shape["fsdp"]

    def for_decoding(self) -> "Layout":
        return replace(self, decoding=True)

    def sharding(self, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding:
        """Axes that are not named, or that the mesh does not divide, are replicated."""
        table = DECODING if self.decoding else TRAINING
        spec: list[str | None] = []
        for axis, size in zip(axes, shape, strict=False):
            mesh_axis = table.get(axis or "")
            shards = self.mesh.shape[mesh_axis] if mesh_axis else 1
            spec.append(mesh_axis if shards > 1 and size % shards == 0 else None)
        while spec and spec[-1] is None:  # jit would compile again for another spelling of one sharding
            spec.pop()
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def constrain(self, array: jax.Array, *axes: str | None) -> jax.Array:
        return jax.lax.with_sharding_constraint(array, self.sharding(axes, array.shape))


def make_layout(fsdp: int = 0, tensor: int = 1) -> Layout:
    """`fsdp=0` takes every device that `tensor` leaves."""
    devices = jax.devices()
    if fsdp * tensor > len(devices) or (not fsdp and len(devices) % tensor):
        raise HintRLError(f"mesh.fsdp={fsdp} and mesh.tensor={tensor} do not fit the {len(devices)} device(s) found.")
    fsdp = fsdp or len(devices) // tensor
    mesh = jax.make_mesh(
        (fsdp, tensor), ("fsdp", "tensor"), axis_types=(AxisType.Auto,) * 2, devices=devices[: fsdp * tensor]
    )
    return Layout(mesh)
