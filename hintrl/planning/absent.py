"""A run's parts on devices that are not there."""

from typing import Any

from ml_collections import ConfigDict

from hintrl.assembly.blueprint import Blueprint, check_lengths, model_overrides
from hintrl.assembly.phases import RunShapes, shapes_of
from hintrl.assembly.teachers import has_local_teacher, local_teacher_config
from hintrl.configs.backbones.sizes import SIZES
from hintrl.model import hub
from hintrl.model.families import read_spec, with_overrides
from hintrl.model.spec import ModelSpec
from hintrl.parallel.layout import Layout
from hintrl.run.sources import open_model
from hintrl.run.workdir import Workdir
from hintrl.support import storage


def absent_run(config: ConfigDict, layout: Layout, capacity: float) -> RunShapes:
    """The parts of a run, with no file of its model but the config."""
    sizes, teacher = _spec(config.model.path, *model_overrides(config)), None
    check_lengths(config, sizes)
    # No tokenizer is at hand. One id beyond the support keeps the mask on the logits in the program.
    second = _spec(config.loss.teacher_model) if config.loss.teacher == "model" else None
    support = min(sizes.vocab, (second or sizes).vocab) - 1
    policy = Blueprint(config, sizes, layout, capacity, support, (0,), second_spec=second)
    if has_local_teacher(config):
        sizes = _spec(config.teacher.model)
        teacher = Blueprint(local_teacher_config(config, sizes.context), sizes, layout, capacity, sizes.vocab - 1, (0,))
    return shapes_of(policy, teacher)


def _spec(name: str, *overrides: Any) -> ModelSpec:
    """A folder needs only its config.json."""
    if name in SIZES or hub.is_hub_id(name):
        described = SIZES.get(name) or hub.fetch_config(name)
    elif (file := storage.locate(name) / "config.json").exists() and not Workdir(name).holds_run:
        described = storage.read_json(file)
    else:
        described = open_model(name).config
    return read_spec(with_overrides(described, *overrides))
