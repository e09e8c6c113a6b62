"""A run's parts on devices that are not there."""

from typing import Any

from ml_collections import ConfigDict

from hintrl.configs.backbones.sizes import SIZES
from hintrl.model import hub
from hintrl.model.families import read_spec
from hintrl.model.hf_config import with_overrides
from hintrl.model.spec import ModelSpec
from hintrl.parallel.slices import Slice
from hintrl.planning.meshes import Devices, absent_devices, configured_meshes, with_chosen_meshes, with_leanest_mesh
from hintrl.planning.phases import RunShapes, shapes_of
from hintrl.planning.run_spec import RunSpec, check_guide, check_lengths, model_overrides
from hintrl.rollouts.hint_service import has_local_teacher, local_teacher_config
from hintrl.support import storage
from hintrl.workdir.files import Workdir
from hintrl.workdir.models import open_model


def absent_run(config: ConfigDict, devices: Devices, capacity: float) -> RunShapes:
    """The parts of a run, with no file of its model but the config."""
    spec = _spec(config.model.path, *model_overrides(config))
    check_lengths(config, spec)
    guide_spec = _spec(config.loss.teacher_model) if config.loss.teacher == "model" else None
    # No tokenizer is at hand. One id beyond the support keeps the mask on the logits in the program.
    support = min(spec.vocab, (guide_spec or spec).vocab) - 1
    if guide_spec:
        check_guide(config, guide_spec, support)
    layout = devices.layout(configured_meshes(config, devices))
    policy = RunSpec(config, spec, layout, capacity, support, stop_ids=(0,), guide_spec=guide_spec)
    teacher = _teacher(policy, devices) if has_local_teacher(config) else None
    return shapes_of(with_chosen_meshes(policy, devices, training=True, teacher=lambda: teacher), teacher)


def run_on(config: ConfigDict, hardware: Slice) -> RunShapes:
    return absent_run(config, absent_devices(hardware), hardware.chip.memory)


def _teacher(policy: RunSpec, devices: Devices) -> RunSpec:
    spec = _spec(policy.config.teacher.model)
    config = local_teacher_config(policy.config, spec.context)
    teacher = RunSpec(config, spec, policy.layout, policy.capacity, spec.vocab - 1, stop_ids=(0,))
    return with_leanest_mesh(teacher, devices)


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
