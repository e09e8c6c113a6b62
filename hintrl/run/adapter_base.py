"""Whether the model that a run started from will do as its adapter's base, when PEFT loads it by name."""

import pathlib

from hintrl.errors import HintRLError
from hintrl.model import hub
from hintrl.model.adapters import Base
from hintrl.model.families import read_spec
from hintrl.model.hf_config import Config, sees_images
from hintrl.run.sources import ModelSource, split_step
from hintrl.run.workdir import Workdir
from hintrl.support.storage import read_json


class NoBaseError(Exception):
    """It says why, in a sentence."""


def loadable_base(source: ModelSource) -> Base:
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
        return Base(name, "model.language_model")
    if sees_images(config) and source.spec.tied_head and not config["text_config"].get("tie_word_embeddings"):
        raise NoBaseError(f"{name} ties its head outside text_config, so PEFT would load it with a random head.")
    return Base(name)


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
