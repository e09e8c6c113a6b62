"""Whatever stands for a model: a hub id, a folder, a workdir's checkpoint, or a function that makes a folder."""

import json
import pathlib
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from hintrl.errors import HintRLError
from hintrl.keys import with_role
from hintrl.model import hub
from hintrl.model.families import read_spec
from hintrl.model.hf_config import for_export, text_config, with_overrides
from hintrl.model.lora import Lora, merged
from hintrl.model.spec import ModelSpec, Params, Weight
from hintrl.model.weights import has_own_head, load_params
from hintrl.parallel.allocators import return_freed_memory
from hintrl.parallel.hosts import everywhere
from hintrl.parallel.layout import Layout
from hintrl.support import storage
from hintrl.support.logs import activity, log
from hintrl.support.options import Role
from hintrl.support.plugins import is_reference, load_function
from hintrl.text.tokenizer import Tokenizer
from hintrl.workdir import checkpoints
from hintrl.workdir.files import Workdir
from hintrl.workdir.identity import checkpoint_fingerprint, checkpoint_in
from hintrl.workdir.split import Split, exported_split, split_at

SETTINGS_FILE = "hintrl.json"
SETTINGS_FORMAT = 1
HANDED_ON = Role.INHERITED | Role.EXPORTED  # by a workdir, to an evaluation


@dataclass(frozen=True)
class ModelSource:
    name: str  # by which another host finds the same model
    folder: pathlib.Path  # on this host: the config and the tokenizer, and the weights unless they are in a checkpoint
    config: dict[str, Any]
    fingerprint: str
    step: int | None = None  # of the checkpoint
    lora: Lora | None = None  # the checkpoint holds adapters, which are merged as it loads
    settings: dict[str, Any] = field(default_factory=dict)  # the keys that it was trained with and hands on

    @property
    def spec(self) -> ModelSpec:
        return read_spec(self.config)

    def load_params(self, layout: Layout, dtype: str = "float32", by_layer: bool = False) -> Params:
        """The weights. With `by_layer`, a folder's come in the sampler's form, but a checkpoint's are stacked."""
        with activity(f"Loading the weights of {self.name}"):
            if layout.mesh.is_multi_process:
                return _load_everywhere(self.name, layout, dtype, by_layer)
            params = self._load(layout, dtype, by_layer)
        return_freed_memory()
        return params

    def stop_ids(self, tokenizer: Tokenizer, chat_template: bool, more: Sequence[int] = ()) -> tuple[int, ...]:
        """The first is the one that ends supplied text."""
        named = [tokenizer.turn_end_id() if chat_template else None, tokenizer.eos_id, *hub.stop_ids(self.folder)]
        return tuple(dict.fromkeys([*(x for x in named if x is not None and x < self.spec.vocab), *more]))

    def write_description(
        self, folder: storage.Name, tokenizer: Tokenizer, dtype: str = "float32", stop_ids: Sequence[int] = ()
    ) -> None:
        """Everything but the weights."""
        config = {key: value for key, value in self.config.items() if key not in ("torch_dtype", "_name_or_path")}
        generation_file = self.folder / "generation_config.json"
        generation = storage.read_json(generation_file) if generation_file.exists() else {}
        if stop_ids:
            generation = {**generation, "eos_token_id": list(stop_ids), "_from_model_config": False}
        with tempfile.TemporaryDirectory() as scratch:
            draft = pathlib.Path(scratch)
            (draft / "config.json").write_text(json.dumps({**for_export(config), "dtype": dtype}, indent=2))
            if generation:
                (draft / "generation_config.json").write_text(json.dumps(generation, indent=2))
            tokenizer.save(draft)
            storage.upload(draft, storage.locate(folder))

    def read_trained(self, layout: Layout, dtype: str = "float32") -> Params:
        """What a checkpoint holds: all the weights, or the adapters."""
        assert self.step
        like = _like(self.lora.weights(self.spec) if self.lora else self.spec.weights(), layout, dtype)
        return checkpoints.read_items(split_step(self.name)[0].checkpoints, self.step, {"params": like})["params"]

    def read_frozen(self, layout: Layout, dtype: str) -> Params:
        """The weights that a checkpoint's adapters were trained on."""
        return checkpoints.read_frozen(split_step(self.name)[0].frozen, _like(self.spec.weights(), layout, dtype))

    def _load(self, layout: Layout, dtype: str, by_layer: bool) -> Params:
        if self.step is None:
            return load_params(self.folder, self.spec, layout, dtype, by_layer)
        if self.step == 0:
            return _initial_model(split_step(self.name)[0])._load(layout, dtype, by_layer)
        if not self.lora:
            return self.read_trained(layout, dtype)
        params = self.read_frozen(layout, dtype)
        adapters = self.read_trained(layout)
        for name, matrix in self.spec.adapted().items():
            pair = adapters[f"{name}_lora_a"], adapters[f"{name}_lora_b"]
            weight = merged(self.lora, dtype, matrix.is_by_expert, params[name], *pair)
            params[name] = jax.device_put(weight, params[name].sharding)
        return params


def _like(weights: Mapping[str, Weight], layout: Layout, dtype: str) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        n: jax.ShapeDtypeStruct(w.shape, dtype, sharding=layout.sharding(w.axes, w.shape)) for n, w in weights.items()
    }


@everywhere
def _load_everywhere(name: str, layout: Layout, dtype: str, by_layer: bool) -> Params:
    return open_model(name)._load(layout, dtype, by_layer)


def open_model(name: str, *overrides: Any) -> ModelSource:
    """The model that a name stands for. `overrides` are those of `hf_config.with_overrides`."""
    workdir, which = split_step(name)
    source = open_checkpoint(name) if which or workdir.holds_run else _open_folder(name)
    return replace(source, config=with_overrides(source.config, *overrides))


def open_checkpoint(name: str) -> ModelSource:
    """The checkpoint that `name` gives as DIR (its last), DIR@STEP or DIR@best."""
    workdir, which = split_step(name)
    record = workdir.read_record()
    step = _pick_step(workdir, which)
    if step == 0:
        _initial_model(workdir)
    config = record["config"]
    folder = storage.download(workdir.model)
    return ModelSource(
        name=f"{workdir.path}@{step}",
        folder=folder,
        config=text_config(storage.read_json(folder / "config.json")),
        fingerprint=checkpoint_fingerprint(step, record["run_id"]),
        step=step,
        lora=Lora(config["lora.rank"], config["lora.alpha"]) if config["lora.rank"] and step else None,
        settings=with_role(config, HANDED_ON),
    )


def _initial_model(workdir: Workdir) -> ModelSource:
    """Step 0 has no checkpoint, since it is the model that the run started from."""
    record = workdir.read_record()
    name = record["config"]["model.path"]
    fingerprint = record["inputs"]["model.path"]
    started_at = checkpoint_in(fingerprint)
    where = f"Step 0 of {workdir.path} is the model that it started from, {name}"
    try:
        source = open_model(f"{split_step(name)[0].path}@{started_at[0]}" if started_at else name)
    except HintRLError as error:
        raise HintRLError(f"{where}. {error}") from error
    if source.fingerprint != fingerprint:
        raise HintRLError(f"{where}, which has changed since.")
    return source


def split_of(name: str) -> Split:
    """What a checkpoint or an export has held out and trained on. It fetches nothing."""
    workdir, which = split_step(name)
    if workdir.holds_run:
        return split_at(workdir, _pick_step(workdir, which))
    return exported_split(name) or Split(is_complete=not (workdir.path / SETTINGS_FILE).exists())


def workdir_settings(name: str) -> dict[str, Any]:
    """What a workdir hands on to an evaluation, and nothing for any other model. It fetches no weights."""
    workdir = split_step(name)[0]
    return with_role(workdir.read_record()["config"], HANDED_ON) if workdir.holds_run else {}


def _open_folder(name: str) -> ModelSource:
    generated = is_reference(name)
    folder = hub.find_folder(str(load_function(name, "model.path")()) if generated else name)
    config = text_config(storage.read_json(folder / "config.json"))
    read_spec(config)  # an unsupported model is refused for that, before anything is said of its weights
    if config.get("tie_word_embeddings") and has_own_head(folder):
        log.warning("%s ties its head to its embedding, but its files hold another head, which is used.", name)
        config = {**config, "tie_word_embeddings": False}
    # A generated model is known by its folder's name: made on another machine, its last bits may differ.
    fingerprint = folder.name if generated else hub.fingerprint(folder)
    return ModelSource(name, folder, config, fingerprint, settings=_exported_settings(folder))


def split_step(name: str) -> tuple[Workdir, str]:
    if "@" not in name or storage.locate(name).exists():
        return Workdir(name), ""
    path, _, which = name.rpartition("@")
    return Workdir(path), which


def _pick_step(workdir: Workdir, which: str) -> int:
    """The step that `which` names: a number, "best", or empty for the last."""
    steps = checkpoints.saved_steps(workdir.checkpoints)
    if not steps:
        raise HintRLError(f"{workdir.path} has no checkpoint yet.")
    step: int | None = steps[-1]
    if which == "best":
        step = _best_step(workdir, steps[-1])
    elif which:
        step = int(which) if which.isdecimal() else None
    if step is None or step not in (0, *steps):
        raise HintRLError(
            f"{workdir.path} has no checkpoint @{which}. It keeps the steps {', '.join(map(str, steps))}."
        )
    return step


def _best_step(workdir: Workdir, last: int) -> int | None:
    """The last checkpoint names it, unless it was saved before its own evaluation, or step 0 was left out."""
    progress = checkpoints.read_progress(workdir.checkpoints, last)
    if not workdir.read_record()["config"]["checkpoint.keep_best"]:
        return progress.best_step
    accuracies = {row["step"]: row.get("eval/accuracy", -1) for row in workdir.read_metrics()}
    scored = {0: accuracies.get(0, -1), progress.best_step: progress.best_accuracy, last: accuracies.get(last, -1)}
    return max((step for step in scored if scored[step] >= 0), key=scored.__getitem__, default=None)


def _exported_settings(folder: pathlib.Path) -> dict[str, Any]:
    if not (folder / SETTINGS_FILE).exists():
        return {}
    stored = storage.read_versioned(folder / SETTINGS_FILE, SETTINGS_FORMAT)
    return with_role(stored["settings"], Role.EXPORTED)
