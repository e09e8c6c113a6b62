"""Moves weights between Hugging Face safetensors files and our stacked, fused, sharded params."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from hintrl.errors import HintRLError, first_line
from hintrl.model.hf_names import FUSED_EXPERTS, OUTSIDE_LAYERS, Index, Stored, expert_tensor, shape_of, stored_as
from hintrl.model.spec import STACKED, ModelSpec, Params, Weight, name_in_layer, unstacked
from hintrl.parallel.layout import Layout

INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 4 * 2**30

_BESIDE_IMAGES = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


def weight_files(folder: Path) -> list[Path]:
    names = ["model.safetensors"]
    if not (folder / names[0]).exists() and (folder / INDEX_FILE).exists():
        names = sorted(set(json.loads((folder / INDEX_FILE).read_text())["weight_map"].values()))
    for name in names:
        if not (folder / name).exists():
            raise HintRLError(f"{folder} lacks {name}. hintrl reads weights in the safetensors format.")
    return [folder / name for name in names]


def has_own_head(folder: Path) -> bool:
    """Whether the files hold a head that is not the embedding. transformers then unties them."""
    with _tensors(folder) as tensors:
        if OUTSIDE_LAYERS["head"] not in tensors or OUTSIDE_LAYERS["embed"] not in tensors:
            return False
        return not np.array_equal(tensors[OUTSIDE_LAYERS["head"]][:], tensors[OUTSIDE_LAYERS["embed"]][:])


class _OfExpert(NamedTuple):
    """One expert's tensor, as a part of the rows of a fused one. It is sliced as a tensor of its own is."""

    fused: Any
    expert: int
    rows: range

    def get_shape(self) -> list[int]:
        return [len(self.rows), self.fused.get_shape()[2]]

    def __getitem__(self, index: Any) -> np.ndarray:  # type: ignore[override]
        rows = self.rows[index[0]]
        return self.fused[self.expert : self.expert + 1, rows.start : rows.stop, index[1]][0]


def _unfused(name: str, tensor: Any) -> dict[str, Any]:
    """The tensor by its name or, if it holds all of a layer's experts, its parts by theirs."""
    layer, _, kind = name.partition("mlp.experts.")
    if kind not in FUSED_EXPERTS or len(tensor.get_shape()) != 3:
        return {name: tensor}
    experts, rows, _ = tensor.get_shape()
    each = rows // len(FUSED_EXPERTS[kind])
    return {
        layer + expert_tensor(number, part): _OfExpert(tensor, number, range(place * each, (place + 1) * each))
        for number in range(experts)
        for place, part in enumerate(FUSED_EXPERTS[kind])
    }


@contextmanager
def _tensors(folder: Path, prefix: str = "") -> Iterator[dict[str, Any]]:
    """The tensors whose names have that prefix, by the rest of their names. None is read until it is sliced."""
    with ExitStack() as open_files:
        tensors = {}
        for path in weight_files(folder):
            try:
                file = open_files.enter_context(safe_open(path, framework="numpy"))
            except SafetensorError as error:
                raise HintRLError(f"{path} is damaged ({first_line(error)}).") from error
            for key in file.keys():  # noqa: SIM118
                name = _BESIDE_IMAGES.sub("", key) if "language_model" in key else key
                if name.startswith(prefix):
                    tensors.update(_unfused(name.removeprefix(prefix), file.get_slice(key)))
        yield tensors


def load_params(
    folder: Path, spec: ModelSpec, layout: Layout, dtype: str = "float32", by_layer: bool = False
) -> Params:
    """The params in a folder's files: stacked, or `by_layer` as the sampler takes them.

    Each device's shard is read from the files on its own, so none holds a whole sharded weight.
    """
    with _tensors(folder) as tensors:
        _check_shapes(folder, spec, tensors)

    def load(weight: Weight, read: Callable[[Index], np.ndarray]) -> jax.Array:
        def shard(index: Any) -> np.ndarray:
            bounded = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, weight.shape, strict=True))
            return read(bounded).astype(jnp.dtype(dtype), copy=False)

        return jax.make_array_from_callback(weight.shape, layout.sharding(weight.axes, weight.shape), shard)

    params = {}
    for name, weight in spec.weights().items():
        if by_layer and weight.layers:
            for number in weight.layers:
                read_layer = functools.partial(_read_layer, folder, spec, name, number)
                params[name_in_layer(name, number)] = load(unstacked(weight), read_layer)
        else:
            params[name] = load(weight, functools.partial(_read_weight, folder, spec, name, dtype))
    return params


def save_params(folder: Path, spec: ModelSpec, params: Mapping[str, Any], dtype: str = "float32") -> None:
    """Writes one file, or several with an index, as transformers does."""
    sizes = {name: math.prod(shape) * jnp.dtype(dtype).itemsize for name, shape in _hf_shapes(spec).items()}
    files = _split_among_files(sizes)
    tensors = dict(_hf_tensors(spec, {name: np.asarray(weight) for name, weight in params.items()}))
    weight_map = {}
    for number, names in enumerate(files, 1):
        file = "model.safetensors" if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        shard = {name: np.ascontiguousarray(tensors[name], dtype=jnp.dtype(dtype)) for name in names}
        save_tensors(shard, folder / file)
        weight_map.update(dict.fromkeys(names, file))
    if len(files) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index))


def _split_among_files(sizes: Mapping[str, int]) -> list[list[str]]:
    files: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if filled and filled + size > SHARD_BYTES:
            files.append([])
            filled = 0
        files[-1].append(name)
        filled += size
    return files


def save_tensors(tensors: dict[str, np.ndarray], file: Path) -> None:
    file.touch()
    mode = file.stat().st_mode  # by the umask, which safetensors ignores
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(mode)


def _read_weight(folder: Path, spec: ModelSpec, name: str, dtype: str, index: Index) -> np.ndarray:
    if name in OUTSIDE_LAYERS:
        with _tensors(folder) as tensors:
            return tensors[OUTSIDE_LAYERS[name]][index]
    shard = np.empty(shape_of(index), jnp.dtype(dtype))
    for place, number in enumerate(spec.weights()[name].layers):
        shard[place] = _read_layer(folder, spec, name, number, index[1:])
    return shard


def _read_layer(folder: Path, spec: ModelSpec, name: str, number: int, index: Index) -> np.ndarray:
    # The files are opened anew, since what was read of a mapped file stays in memory.
    with _tensors(folder, f"model.layers.{number}.") as tensors:
        return _stored(spec, name, number).read(tensors, index)


def _stored(spec: ModelSpec, name: str, number: int) -> Stored:
    return stored_as(spec.layers[number])[name.removeprefix(STACKED)]


def layer_tensors(spec: ModelSpec, name: str, stack: np.ndarray) -> Iterator[tuple[int, str, np.ndarray]]:
    """transformers' tensors for the stacked weight `name`, each with its place in the stack and its name."""
    for place, number in enumerate(spec.weights()[name].layers):
        for suffix, tensor in _stored(spec, name, number).split(stack[place]).items():
            yield place, f"layers.{number}.{suffix}", tensor


def _hf_tensors(spec: ModelSpec, params: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    for name, weight in params.items():
        if name in OUTSIDE_LAYERS:
            yield OUTSIDE_LAYERS[name], weight
        else:
            yield from ((f"model.{key}", tensor) for _, key, tensor in layer_tensors(spec, name, weight))


def _hf_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    hollow = {name: np.broadcast_to(np.int8(0), weight.shape) for name, weight in spec.weights().items()}
    return {name: tensor.shape for name, tensor in _hf_tensors(spec, hollow)}


def _check_shapes(folder: Path, spec: ModelSpec, tensors: Mapping[str, Any]) -> None:
    for name, shape in _hf_shapes(spec).items():
        if name not in tensors:
            raise HintRLError(f"The weights in {folder} lack {name}, which its config.json calls for.")
        found = tuple(tensors[name].get_shape())
        if found != shape:
            raise HintRLError(f"{name} in {folder} has the shape {found}, but its config.json calls for {shape}.")
