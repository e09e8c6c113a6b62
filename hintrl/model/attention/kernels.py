"""Which kernels `model.attention` stands for on each kind of device, and the block sizes that are worth timing."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from hintrl.errors import HintRLError
from hintrl.model.attention.gpu import Cudnn, PageList
from hintrl.model.attention.hopper import FusedPaged
from hintrl.model.attention.interface import Heads, PackedKernel, PagedKernel
from hintrl.model.attention.plain import PlainPacked, PlainPaged
from hintrl.model.attention.tpu import RaggedPaged, Splash
from hintrl.parallel.layout import Layout
from hintrl.parallel.slices import is_hopper

Kernel = PackedKernel | PagedKernel
SMALL_VECTOR_MEMORY = "TPU v2", "TPU v3", "TPU v4", "TPU v4 lite"  # 16 MiB, by JAX's tpu_info
_BY_NAME = {kind.__name__: kind for kind in (PlainPacked, PlainPaged, Splash, RaggedPaged, Cudnn, PageList, FusedPaged)}


class Kernels(NamedTuple):
    packed: PackedKernel  # for the update, and for scoring
    paged: PagedKernel  # for prefill and decoding


def plain_kernels(platform: str) -> Kernels:
    if platform == "cpu":
        return Kernels(PlainPacked(), PlainPaged())
    return Kernels(PlainPacked(block=128, pairs_at_once=32), PlainPaged(keys_at_once=4_000_000))


def usual_kernels(attention: str, layout: Layout, dtype: str, heads: Heads) -> Kernels:
    """The kernels that the config asks for, at the block sizes that are taken where none have been timed."""
    platform = layout.platform
    plain = plain_kernels(platform)
    if attention == "splash" or (attention == "auto" and platform == "tpu"):
        on_tpu = platform == "tpu"
        ragged = RaggedPaged(vector_mib=15 if layout.device_kind in SMALL_VECTOR_MEMORY else 32)
        is_ragged = on_tpu and RaggedPaged.takes(heads, dtype)
        return Kernels(Splash(interpret=not on_tpu), ragged if is_ragged else plain.paged)
    if attention == "cudnn" and platform != "gpu":
        return Kernels(Cudnn(implementation="xla"), PageList())
    if attention == "plain" or platform != "gpu":
        return plain
    if dtype == "bfloat16":
        is_fused = is_hopper(layout.device_kind) and FusedPaged.takes(heads)
        return Kernels(Cudnn(), FusedPaged() if is_fused else PageList())
    if attention == "cudnn":
        raise HintRLError("cuDNN's attention needs model.dtype=bfloat16. Or set model.attention=auto.")
    return Kernels(plain.packed, PageList())


def block_sizes_to_time(kernel: Kernel) -> list[Kernel]:
    """The kernel, at each of a few sizes."""
    match kernel:
        case Splash():
            return [dataclasses.replace(kernel, block=block) for block in (256, 512, 1024)]
        case RaggedPaged():
            sizes = [(queries, keys) for queries in (8, 16, 32) for keys in (512, 1024, 2048)]
            return [dataclasses.replace(kernel, queries=queries, keys=keys) for queries, keys in sizes]
        case FusedPaged():
            return [dataclasses.replace(kernel, stages=stages) for stages in (2, 3)]
    return [kernel]


def stand_in_for(kernel: Kernel, platform: str) -> Kernel:
    """The kernel that takes the place of one that does not work. The plain kernel stands in for itself."""
    if isinstance(kernel, FusedPaged):
        return PageList()
    plain = plain_kernels(platform)
    return plain.packed if isinstance(kernel, PackedKernel) else plain.paged


def as_json(kernel: Any) -> dict[str, Any]:
    return {"kernel": type(kernel).__name__, **dataclasses.asdict(kernel)}


def from_json(stored: Mapping[str, Any]) -> Kernel:
    sizes = {name: value for name, value in stored.items() if name != "kernel"}
    return _BY_NAME[stored["kernel"]](**sizes)
