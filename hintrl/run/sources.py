"""Whatever stands for a model: a hub id, a folder, a workdir's checkpoint, or a function that makes a folder."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax

from hintrl.errors import HintRLError
from hintrl.model import hub
from hintrl.model.decoder import Params, param_shardings
from hintrl.model.spec import ModelSpec, read_spec, with_overrides
from hintrl.model.weights import load_params
from hintrl.parallel.layout import Layout
from hintrl.plugins import is_reference, load_function
from hintrl.run import checkpoints
from hintrl.run.workdir import Workdir
from hintrl.text.tokenizer import Tokenizer

SETTINGS_FILE = "hintrl.json"
SETTINGS_FORMAT = 1
INHERITED = ("prompt.", "rollout.stop_", "rollout.max_new_tokens", "reward.grader", "reward.extract")
# Not in an export: a downloaded folder must not be able to name code for us to run.
INHERITED_FROM_WORKDIR = ("reward.function", "reward.correct_at")


@dataclass(frozen=True)
class ModelSource:
    folder: Path  # the config and the tokenizer, and the weights unless they are in a checkpoint
    config: dict[str, Any]
    fingerprint: str
    checkpoint: tuple[Path, int] | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # the INHERITED config keys that it was trained with

    @property
    def spec(self) -> ModelSpec:
        return read_spec(self.config)

    def load_params(self, layout: Layout, dtype: str = "float32") -> Params:
        spec = self.spec
        if self.checkpoint is None:
            return load_params(self.folder, spec, layout, dtype)
        shardings = param_shardings(spec, layout)
        like = {
            name: jax.ShapeDtypeStruct(w.shape, dtype, sharding=shardings[name]) for name, w in spec.weights().items()
        }
        return checkpoints.read_params(*self.checkpoint, like)

    def write_description(self, folder: Path, tokenizer: Tokenizer, dtype: str = "float32") -> None:
        """Everything but the weights."""
        folder.mkdir(parents=True, exist_ok=True)
        config = {key: value for key, value in self.config.items() if key not in ("torch_dtype", "_name_or_path")}
        (folder / "config.json").write_text(json.dumps({**config, "dtype": dtype}, indent=2))
        if (self.folder / "generation_config.json").exists():
            (folder / "generation_config.json").write_bytes((self.folder / "generation_config.json").read_bytes())
        tokenizer.save(folder)


def open_model(name: str, context: int = 0, rope_theta: float = 0.0) -> ModelSource:
    workdir, which = _split(name)
    source = open_checkpoint(name) if which or workdir.holds_run else _open_folder(name)
    return replace(source, config=with_overrides(source.config, context, rope_theta))


def open_checkpoint(name: str) -> ModelSource:
    """`name` is DIR (the last checkpoint), DIR@STEP or DIR@best."""
    workdir, which = _split(name)
    record, step = workdir.read_record(), _pick_step(workdir, which)
    return ModelSource(
        folder=workdir.model,
        config=hub.read_json(workdir.model / "config.json"),
        fingerprint=f"step {step} of run {record['run_id']}",
        checkpoint=(workdir.checkpoints, step),
        settings={
            key: value for key, value in record["config"].items() if key.startswith(INHERITED + INHERITED_FROM_WORKDIR)
        },
    )


def _open_folder(name: str) -> ModelSource:
    generated = is_reference(name)
    folder = hub.find_folder(str(load_function(name, "model.path")()) if generated else name)
    config = hub.read_json(folder / "config.json")
    read_spec(config)  # an unsupported model is refused for that, before anything is said of its weights
    # A generated model is known by its folder's name: made on another machine, its last bits may differ.
    fingerprint = folder.name if generated else hub.fingerprint(folder)
    return ModelSource(folder, config, fingerprint, settings=_exported_settings(folder))


def _split(name: str) -> tuple[Workdir, str]:
    if "@" not in name or Path(name).expanduser().exists():
        return Workdir(name), ""
    path, _, which = name.rpartition("@")
    return Workdir(path), which


def _pick_step(workdir: Workdir, which: str) -> int:
    """`which` is a step, "best", or empty for the last."""
    steps = checkpoints.saved_steps(workdir.checkpoints)
    if not steps:
        raise HintRLError(f"{workdir.path} has no checkpoint yet.")
    step: int | None = steps[-1]
    if which == "best":
        step = checkpoints.read_progress(workdir.checkpoints, steps[-1]).best_step
    elif which:
        step = int(which) if which.isdecimal() else None
    if step is None or step not in steps:
        raise HintRLError(
            f"{workdir.path} has no checkpoint @{which}. It keeps the steps {', '.join(map(str, steps))}."
        )
    return step


def _exported_settings(folder: Path) -> dict[str, Any]:
    if not (folder / SETTINGS_FILE).exists():
        return {}
    stored = hub.read_json(folder / SETTINGS_FILE)
    if stored["format"] > SETTINGS_FORMAT:
        raise HintRLError(f"{folder / SETTINGS_FILE} was written by a newer hintrl. Upgrade to read it.")
    return {key: value for key, value in stored["settings"].items() if key.startswith(INHERITED)}
