"""Which kernels `model.attention` stands for on each kind of device, and the block sizes that are worth timing."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from hintrl.errors import HintRLError
from hintrl.model.attention.gpu import Cudnn, PageList
from hintrl.model.attention.interface import PackedKernel, PagedKernel
from hintrl.model.attention.plain import PlainPacked, PlainPaged
from hintrl.model.attention.tpu import RaggedPaged, Splash

Kernel = PackedKernel | PagedKernel
_BY_NAME = {kind.__name__: kind for kind in (PlainPacked, PlainPaged, Splash, RaggedPaged, Cudnn, PageList)}


class Kernels(NamedTuple):
    packed: PackedKernel  # for the update, and for scoring
    paged: PagedKernel  # for prefill and decoding


def plain_kernels(platform: str) -> Kernels:
    if platform == "cpu":
        return Kernels(PlainPacked(), PlainPaged())
    return Kernels(PlainPacked(block=128, pairs_at_once=32), PlainPaged(keys_at_once=4_000_000))


def usual_kernels(attention: str, platform: str, dtype: str) -> Kernels:
    """The kernels that the config asks for, at the block sizes that are taken where none have been timed."""
    plain = plain_kernels(platform)
    if attention == "splash" or (attention == "auto" and platform == "tpu"):
        on_tpu = platform == "tpu"
        return Kernels(Splash(interpret=not on_tpu), RaggedPaged() if on_tpu else plain.paged)
    if attention == "cudnn" and platform != "gpu":
        return Kernels(Cudnn(implementation="xla"), PageList())
    if attention == "plain" or platform != "gpu":
        return plain
    if dtype == "bfloat16":
        return Kernels(Cudnn(), PageList())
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
        case PageList():
            return [dataclasses.replace(kernel, keys_at_once=keys) for keys in (2**23, 2**25, 2**27)]
    return [kernel]


def as_json(kernel: Any) -> dict[str, Any]:
    return {"kernel": type(kernel).__name__, **dataclasses.asdict(kernel)}


def from_json(stored: Mapping[str, Any]) -> Kernel:
    sizes = {name: value for name, value in stored.items() if name != "kernel"}
    return _BY_NAME[stored["kernel"]](**sizes)
