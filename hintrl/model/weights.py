"""Moves weights between Hugging Face safetensors files and our stacked, fused, sharded params."""

import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from hintrl.errors import HintRLError, first_line
from hintrl.model.lora import Lora
from hintrl.model.spec import ModelSpec, Params
from hintrl.parallel.layout import Layout

INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 4 * 2**30

_WHOLE = {"embed": "model.embed_tokens.weight", "final_norm": "model.norm.weight", "head": "lm_head.weight"}
_PER_LAYER = {
    "layer_attention_norm": ["input_layernorm.weight"],
    "layer_mlp_norm": ["post_attention_layernorm.weight"],
    "layer_q_norm": ["self_attn.q_norm.weight"],
    "layer_k_norm": ["self_attn.k_norm.weight"],
    "layer_qkv": [f"self_attn.{part}_proj.weight" for part in "qkv"],
    "layer_qkv_bias": [f"self_attn.{part}_proj.bias" for part in "qkv"],
    "layer_out": ["self_attn.o_proj.weight"],
    "layer_out_bias": ["self_attn.o_proj.bias"],
    "layer_gate_up": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "layer_down": ["mlp.down_proj.weight"],
}
# Gemma has four norms in a layer, and its `post_attention_layernorm` is not Llama's.
_WITH_OUTPUT_NORMS = {
    **_PER_LAYER,
    "layer_attention_out_norm": ["post_attention_layernorm.weight"],
    "layer_mlp_norm": ["pre_feedforward_layernorm.weight"],
    "layer_mlp_out_norm": ["post_feedforward_layernorm.weight"],
}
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
        if _WHOLE["head"] not in tensors or _WHOLE["embed"] not in tensors:
            return False
        return not np.array_equal(tensors[_WHOLE["head"]][:], tensors[_WHOLE["embed"]][:])


@contextmanager
def _tensors(folder: Path) -> Iterator[dict[str, Any]]:
    with ExitStack() as open_files:
        tensors = {}
        for path in weight_files(folder):
            try:
                file = open_files.enter_context(safe_open(path, framework="numpy"))
            except SafetensorError as error:
                raise HintRLError(f"{path} is damaged ({first_line(error)}).") from error
            tensors.update({_BESIDE_IMAGES.sub("", x): file.get_slice(x) for x in file.keys()})  # noqa: SIM118
        yield tensors


def load_params(folder: Path, spec: ModelSpec, layout: Layout, dtype: str = "float32") -> Params:
    """The params. Each device's shard is read from the files on its own, so none holds a whole sharded weight."""
    with _tensors(folder) as tensors:
        _check_shapes(folder, spec, tensors)
        return {
            name: jax.make_array_from_callback(
                weight.shape,
                layout.sharding(weight.axes, weight.shape),
                functools.partial(_read_shard, tensors, spec, name, dtype),
            )
            for name, weight in spec.weights().items()
        }


def save_params(folder: Path, spec: ModelSpec, params: Mapping[str, Any], dtype: str = "float32") -> None:
    """Writes one file, or several with an index, as transformers does."""
    sizes = {name: math.prod(shape) * jnp.dtype(dtype).itemsize for name, shape in _hf_shapes(spec).items()}
    files = _split_among_files(sizes)
    tensors = dict(_hf_tensors(spec, {name: np.asarray(weight) for name, weight in params.items()}))
    weight_map = {}
    for number, names in enumerate(files, 1):
        file = "model.safetensors" if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        shard = {name: np.ascontiguousarray(tensors[name], dtype=jnp.dtype(dtype)) for name in names}
        _save_file(shard, folder / file)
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


def save_adapters(
    folder: Path, spec: ModelSpec, lora: Lora, adapters: Mapping[str, Any], base: str, dtype: str
) -> None:
    """Writes them as PEFT does. The parts of a fused matrix each get a copy of its A, and their own rows of its B."""
    tensors: dict[str, np.ndarray] = {}
    modules: list[str] = []
    for name in spec.matrices():
        parts = [suffix.removesuffix(".weight") for suffix in _PER_LAYER[name]]
        modules += [part.rpartition(".")[2] for part in parts]
        a_L = np.asarray(adapters[f"{name}_lora_a"])
        b_L = np.asarray(adapters[f"{name}_lora_b"])
        for layer in range(spec.depth):
            for part, rows in zip(parts, _split_layer(spec, name, b_L[layer]), strict=True):
                stem = f"base_model.model.model.layers.{layer}.{part}"
                tensors[f"{stem}.lora_A.weight"] = a_L[layer].reshape(lora.rank, -1)
                tensors[f"{stem}.lora_B.weight"] = rows
    contiguous = {name: np.array(tensor, jnp.dtype(dtype), order="C") for name, tensor in tensors.items()}
    _save_file(contiguous, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": modules,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def _save_file(tensors: dict[str, np.ndarray], file: Path) -> None:
    file.touch()
    mode = file.stat().st_mode  # by the umask, which safetensors ignores
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(mode)


def _suffixes(spec: ModelSpec, name: str) -> list[str]:
    return (_WITH_OUTPUT_NORMS if spec.layers[0].output_norms else _PER_LAYER)[name]


def _read_shard(tensors: Mapping[str, Any], spec: ModelSpec, name: str, dtype: str, index: Any) -> np.ndarray:
    shape = spec.weights()[name].shape
    index = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True))
    if name in _WHOLE:
        return tensors[_WHOLE[name]][index].astype(jnp.dtype(dtype))
    shard = np.empty([part.stop - part.start for part in index], jnp.dtype(dtype))
    for layer in range(spec.depth):
        sources = [tensors[f"model.layers.{layer}.{suffix}"] for suffix in _suffixes(spec, name)]
        shard[layer] = _read_layer(sources, spec, name, index[1:])
    return shard


def _read_layer(sources: list[Any], spec: ModelSpec, name: str, index: tuple[slice, ...]) -> np.ndarray:
    """transformers keeps the fused matrices apart, and their heads flattened."""
    _, Q, H = spec.heads

    def flat(kv_heads: slice, heads_each: int) -> slice:
        return slice(kv_heads.start * heads_each * H, kv_heads.stop * heads_each * H)

    if name in ("layer_qkv", "layer_qkv_bias"):
        parts = []
        for source, heads_each in zip(sources, (Q, 1, 1), strict=True):
            rows = source[(flat(index[0], heads_each), *index[3:])]
            parts.append(rows.reshape(-1, heads_each, H, *rows.shape[1:]))
        return np.concatenate(parts, axis=1)
    if name == "layer_out":
        out = sources[0][index[0], flat(index[1], Q)]
        return out.reshape(len(out), -1, Q, H)
    if name == "layer_gate_up":
        return np.stack([x[index[1:]] for x in sources])
    return sources[0][index]


def _hf_tensors(spec: ModelSpec, params: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    for name, weight in params.items():
        if name in _WHOLE:
            yield _WHOLE[name], weight
            continue
        for layer, own in enumerate(weight):
            for suffix, tensor in zip(_suffixes(spec, name), _split_layer(spec, name, own), strict=True):
                yield f"model.layers.{layer}.{suffix}", tensor


def _split_layer(spec: ModelSpec, name: str, weight: np.ndarray) -> list[np.ndarray]:
    if name in ("layer_qkv", "layer_qkv_bias"):
        Q = spec.heads.queries_per_kv
        parts = np.split(weight, [Q, Q + 1], axis=1)
        return [x.reshape(-1, *x.shape[3:]) for x in parts]
    if name == "layer_out":
        return [weight.reshape(spec.width, -1)]
    return list(weight) if name == "layer_gate_up" else [weight]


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
