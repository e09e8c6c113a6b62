"""`hintrl export`"""

import json
import os
import pathlib
import tempfile
from typing import Annotated

import jax

from hintrl.commands.flags import Flag
from hintrl.errors import HintRLError, first_line
from hintrl.keys import outside_mix, with_role
from hintrl.model import hub
from hintrl.model.adapters import Base, save_adapters
from hintrl.model.families import read_spec
from hintrl.model.hf_config import Config, sees_images
from hintrl.model.weights import save_params
from hintrl.parallel import hosts
from hintrl.parallel.layout import Layout, make_layout
from hintrl.support import storage
from hintrl.support.logs import log
from hintrl.support.options import Role
from hintrl.support.storage import read_json
from hintrl.text.tokenizer import Tokenizer
from hintrl.workdir.files import Workdir
from hintrl.workdir.models import SETTINGS_FILE, SETTINGS_FORMAT, ModelSource, open_checkpoint, split_of, split_step
from hintrl.workdir.split import write_exported_split

WITH_IMAGES = "model.language_model"  # the module that holds the layers of a model that also sees images
_BASE_WRITTEN = (
    "%s So the adapter's base is exported too, as %s. If you move it, change base_model_name_or_path in "
    "adapter_config.json."
)


@hosts.command
def export(
    workdir: Annotated[storage.Name, Flag("the checkpoint; by default a run's last", "DIR[@STEP|@best]")],
    out: Annotated[storage.Name, Flag("a new or empty folder", "DIR")],
    dtype: Annotated[
        str, Flag("bfloat16 is half the size, but rounds a short run away", "float32|bfloat16")
    ] = "float32",
    adapter: Annotated[bool, Flag("only a LoRA run's adapter, for PEFT")] = False,
) -> storage.Path:
    """Writes a checkpoint (`DIR`, `DIR@STEP` or `DIR@best`) as a folder that transformers loads.

    LoRA is merged, or with `adapter` is written alone, for PEFT. If PEFT could not load the model that the
    adapter was trained on, that is written too, to the folder `base`.
    """
    target = storage.locate(out)
    if dtype not in ("float32", "bfloat16"):
        raise HintRLError(f"dtype must be float32 or bfloat16, not {dtype!r}.")
    if target.exists() and (not target.is_dir() or storage.children(target)):
        raise HintRLError(f"{target} is not an empty folder. Choose another, so that nothing is overwritten.")
    source = open_checkpoint(os.fspath(workdir))
    remote = storage.is_object_store(target)
    if adapter and source.step == 0:
        raise HintRLError(f"{workdir} is step 0, the model that the run started from, which has no adapter yet.")
    if adapter and not source.lora:
        raise HintRLError(f"{workdir} was trained in full, so it has no adapter to export.")
    in_host_memory = make_layout(1, devices=jax.local_devices(backend="cpu")[:1])
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=None if remote else target.parent, prefix=".export-") as scratch:
            draft = pathlib.Path(scratch) / "model"
            tokenizer = Tokenizer.load(source.folder)
            trained = source.settings
            stop_ids = source.stop_ids(tokenizer, trained["prompt.chat_template"], trained["rollout.stop_ids"])
            source.write_description(draft, tokenizer, dtype, stop_ids)
            if adapter and source.lora:
                (draft / "config.json").unlink()  # transformers would look for whole weights beside it
                try:
                    base = _loadable_base(source)
                except NoBaseError as reason:
                    base = _write_base(source, tokenizer, in_host_memory, dtype, draft, target)
                    log.warning(_BASE_WRITTEN, reason, base.name)
                save_adapters(draft, source.spec, source.lora, source.read_trained(in_host_memory), base, dtype)
            else:
                save_params(draft, source.spec, source.load_params(in_host_memory, dtype), dtype)
            settings = with_role(source.settings, Role.EXPORTED)
            stored = {"format": SETTINGS_FORMAT, "step": source.step, "settings": settings}
            (draft / SETTINGS_FILE).write_text(json.dumps(stored, indent=2))
            write_exported_split(draft, split_of(source.name))
            if remote:
                storage.upload(draft, target)
            else:
                draft.replace(target)
    except OSError as error:
        raise HintRLError(f"Cannot write {target} ({first_line(error)}).") from error
    if any(value for key, value in source.settings.items() if outside_mix(key) in ("task.tools", "task.environment")):
        log.warning("An export names no code. To evaluate it, give task.tools or task.environment again.")
    return target


def _write_base(
    source: ModelSource, tokenizer: Tokenizer, layout: Layout, dtype: str, draft: pathlib.Path, target: storage.Path
) -> Base:
    source.write_description(draft / "base", tokenizer, dtype)
    save_params(draft / "base", source.spec, source.read_frozen(layout, dtype), dtype)
    return Base(str(target / "base") if storage.is_object_store(target) else os.path.abspath(target / "base"))


class NoBaseError(Exception):
    """PEFT could not load the model that a run started from. The message says why, in a sentence."""


def _loadable_base(source: ModelSource) -> Base:
    """The hub id or the folder that this checkpoint's run started from."""
    record = split_step(source.name)[0].read_record()
    name = record["config"]["model.path"]
    folder = pathlib.Path(name)
    if (folder / "config.json").exists() and not Workdir(name).holds_run:
        config = _config_in(folder, record["inputs"].get("model.path"))
        name = str(folder.absolute())
    elif hub.is_hub_id(name):
        config = _config_on_hub(name)
    else:
        raise NoBaseError(f"The run started from {name}, which transformers cannot load.")
    if read_spec(config).layers != source.spec.layers:
        raise NoBaseError(f"The run changed the RoPE of {name}, and an adapter cannot say so.")
    # For a causal model, transformers loads all of a Gemma 3 that sees images, but only the text part of a Qwen3.5.
    if config["model_type"] == "gemma3":
        return Base(name, (WITH_IMAGES,))
    if sees_images(config) and source.spec.tied_head and not config["text_config"].get("tie_word_embeddings"):
        raise NoBaseError(f"{name} ties its head outside text_config, so PEFT would load it with a random head.")
    # vLLM loads all of it, and silently ignores keys that name the text part alone. Each ignores the other's keys.
    return Base(name, ("model", WITH_IMAGES)) if sees_images(config) else Base(name)


def _config_in(folder: pathlib.Path, fingerprint: str | None) -> Config:
    try:
        is_same = fingerprint in (None, hub.fingerprint(folder))
    except HintRLError as error:
        raise NoBaseError(error) from error
    if not is_same:
        raise NoBaseError(f"{folder} no longer holds the model that the run started from.")
    return read_json(folder / "config.json")


def _config_on_hub(name: str) -> Config:
    try:
        return hub.fetch_config(name)
    except HintRLError as error:
        raise NoBaseError(error) from error
