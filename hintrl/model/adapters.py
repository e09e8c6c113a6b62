"""Writes LoRA's adapters as PEFT does."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from hintrl.model.lora import Lora
from hintrl.model.spec import ModelSpec
from hintrl.model.weights import layer_tensors, save_tensors


class Base(NamedTuple):
    """The model that PEFT is to load, and put the adapters on."""

    name: str
    module: str = "model"  # the one that holds its layers


def save_adapters(
    folder: Path, spec: ModelSpec, lora: Lora, adapters: Mapping[str, Any], base: Base, dtype: str
) -> None:
    """The parts of a fused matrix each get a copy of its A, and their own rows of its B."""
    tensors: dict[str, np.ndarray] = {}
    targets: dict[str, None] = {}
    for name in spec.matrices():
        a_L = np.asarray(adapters[f"{name}_lora_a"])
        b_L = np.asarray(adapters[f"{name}_lora_b"])
        for place, key, rows in layer_tensors(spec, name, b_L):
            module = key.removesuffix(".weight")
            tensors[f"base_model.model.{base.module}.{module}.lora_A.weight"] = a_L[place].reshape(lora.rank, -1)
            tensors[f"base_model.model.{base.module}.{module}.lora_B.weight"] = rows
            targets[module.rpartition(".")[2]] = None
    contiguous = {name: np.array(tensor, jnp.dtype(dtype), order="C") for name, tensor in tensors.items()}
    save_tensors(contiguous, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "target_modules": list(targets),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
    }
    if base.module != "model":  # the tower that sees images has modules of the same names
        config["exclude_modules"] = ".*vision_tower.*"
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
