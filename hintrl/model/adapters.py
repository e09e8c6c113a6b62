"""Writes LoRA's adapters as PEFT does."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from hintrl.model.hf_names import FUSED_EXPERTS
from hintrl.model.lora import Lora
from hintrl.model.spec import ModelSpec
from hintrl.model.weights import layer_tensors, save_tensors

# PEFT wraps a layer's experts once for each of their two tensors.
_WRAPPED_EXPERTS = {"layer_experts_gate_up": "mlp.experts.base_layer", "layer_experts_down": "mlp.experts"}


class Base(NamedTuple):
    """The model that PEFT is to load, and put the adapters on."""

    name: str
    modules: tuple[str, ...] = ("model",)  # that holds its layers, in each way that it may be loaded


def save_adapters(
    folder: Path, spec: ModelSpec, lora: Lora, adapters: Mapping[str, Any], base: Base, dtype: str
) -> None:
    """The parts of a fused matrix each get a copy of its A, and their own rows of its B."""
    pairs = {}
    for name, matrix in spec.adapted().items():
        a_L = np.asarray(adapters[f"{name}_lora_a"])
        b_L = np.asarray(adapters[f"{name}_lora_b"])
        if matrix.is_by_expert:
            for number, a_ERI, b_EOR in zip(matrix.layers, a_L, b_L, strict=True):
                joined = a_ERI.reshape(-1, a_ERI.shape[2]), b_EOR.transpose(1, 2, 0).reshape(b_EOR.shape[1], -1)
                pairs[f"layers.{number}.{_WRAPPED_EXPERTS[name]}"] = joined
        else:
            for place, key, rows in layer_tensors(spec, name, b_L):
                pairs[key.removesuffix(".weight")] = a_L[place].reshape(lora.rank, -1), rows
    contiguous = {
        f"base_model.model.{outer}.{module}.lora_{letter}.weight": np.array(tensor, jnp.dtype(dtype), order="C")
        for outer in base.modules
        for module, pair in pairs.items()
        for letter, tensor in zip("AB", pair, strict=True)
    }
    save_tensors(contiguous, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "target_modules": list(dict.fromkeys(_target(module, spec) for module in pairs if ".experts" not in module)),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
    }
    if spec.mixtures:
        config["target_parameters"] = [f"mlp.experts.{name}" for name in FUSED_EXPERTS]
    if "model" not in base.modules:  # the tower that sees images has modules of the same names
        config["exclude_modules"] = ".*vision_tower.*"
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def _target(module: str, spec: ModelSpec) -> str:
    """What PEFT is to find the module by. Beside experts, it would take a bare `gate_proj` to mean theirs too."""
    return module if spec.mixtures and ".mlp." in module else module.rpartition(".")[2]
