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
    spec = _spec(config.model.path, *model_overrides(config))
    check_lengths(config, spec)
    guide_spec = _spec(config.loss.teacher_model) if config.loss.teacher == "model" else None
    # No tokenizer is at hand. One id beyond the support keeps the mask on the logits in the program.
    support = min(spec.vocab, (guide_spec or spec).vocab) - 1
    policy = Blueprint(config, spec, layout, capacity, support, stop_ids=(0,), guide_spec=guide_spec)
    if not has_local_teacher(config):
        return shapes_of(policy)
    teacher_spec = _spec(config.teacher.model)
    teacher_config = local_teacher_config(config, teacher_spec.context)
    teacher = Blueprint(teacher_config, teacher_spec, layout, capacity, teacher_spec.vocab - 1, stop_ids=(0,))
    return shapes_of(policy, teacher)


def _spec(name: str, *overrides: Any) -> ModelSpec:
    return read_spec(with_overrides(_model_config(name), *overrides))


def _model_config(name: str) -> dict[str, Any]:
    """A folder needs only its config.json."""
    if name in SIZES:
        return SIZES[name]
    if hub.is_hub_id(name):
        return hub.fetch_config(name)
    file = storage.locate(name) / "config.json"
    if file.exists() and not Workdir(name).holds_run:
        return storage.read_json(file)
    return open_model(name).config
