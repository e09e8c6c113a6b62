"""A run's parts on devices that are not there."""

from dataclasses import replace
from typing import Any

from ml_collections import ConfigDict

from hintrl.configs.backbones.sizes import SIZES
from hintrl.keys import TeacherSettings
from hintrl.model import hub
from hintrl.model.families import read_spec
from hintrl.model.hf_config import with_overrides
from hintrl.model.spec import ModelSpec
from hintrl.parallel.slices import Slice
from hintrl.planning import memory
from hintrl.planning.meshes import Devices, absent_devices, configured_meshes, with_chosen_meshes, with_leanest_mesh
from hintrl.planning.phases import RunShapes, shapes_of
from hintrl.planning.run_spec import RunSpec, check_guide, check_lengths, model_overrides
from hintrl.rollouts.hint_service import is_local_model, local_model_config, teacher_of
from hintrl.rollouts.judge import judges_of
from hintrl.support import storage
from hintrl.workdir.files import Workdir
from hintrl.workdir.models import open_model


def absent_run(config: ConfigDict, devices: Devices, capacity: float) -> RunShapes:
    """The parts of a run, with no file of its model but the config."""
    spec = spec_of(config.model.path, *model_overrides(config))
    check_lengths(config, spec)
    guide_spec = spec_of(config.loss.teacher_model) if config.loss.teacher == "model" else None
    # No tokenizer is at hand. One id beyond the support keeps the mask on the logits in the program.
    support = min(spec.vocab, (guide_spec or spec).vocab) - 1
    if guide_spec:
        check_guide(config, guide_spec, support)
    layout = devices.layout(configured_meshes(config, devices))
    policy = RunSpec(config, spec, layout, capacity, support, stop_ids=(0,), guide_spec=guide_spec)
    policy = replace(policy, judges_bytes=judges_bytes(policy, devices))
    settings = teacher_of(config)
    teacher = _local_model(policy, settings, "teacher", devices) if is_local_model(settings) else None
    return shapes_of(with_chosen_meshes(policy, devices, training=True, teacher=lambda: teacher), teacher)


def run_on(config: ConfigDict, hardware: Slice) -> RunShapes:
    return absent_run(config, absent_devices(hardware), hardware.chip.memory)


def judges_bytes(policy: RunSpec, devices: Devices) -> float:
    """What the weights and the KV caches of the run's local judges take on each device."""
    local = filter(is_local_model, judges_of(policy.config).values())
    judges = [_local_model(policy, settings, "judge", devices) for settings in local]
    return sum(memory.sampler_bytes(judge.engine.model, judge.paging()) for judge in judges)


def _local_model(policy: RunSpec, settings: TeacherSettings, role: str, devices: Devices) -> RunSpec:
    spec = spec_of(settings.model)
    config = local_model_config(policy.config, settings, role, spec.context)
    teacher = RunSpec(config, spec, policy.layout, policy.capacity, spec.vocab - 1, stop_ids=(0,))
    return with_leanest_mesh(teacher, devices)


def models_in(config: ConfigDict) -> list[str]:
    """Every model that a run has on its own devices."""
    called = [teacher_of(config), *judges_of(config).values()]
    guides = [config.loss.teacher_model] if config.loss.teacher == "model" else []
    return [config.model.path, *guides, *(settings.model for settings in called if is_local_model(settings))]


def is_at_hand(name: str) -> bool:
    """Whether `spec_of` knows the model without the network."""
    return name in SIZES or bool(hub.cached_config(name) if hub.is_hub_id(name) else not storage.is_url(name))


def spec_of(name: str, *overrides: Any) -> ModelSpec:
    """A model's shape, with no file of it but the config."""
    return read_spec(with_overrides(_model_config(name), *overrides))


def _model_config(name: str) -> dict[str, Any]:
    """A folder needs only its config.json."""
    if name in SIZES:
        return SIZES[name]
    if hub.is_hub_id(name):
        return hub.cached_config(name) or hub.fetch_config(name)
    file = storage.locate(name) / "config.json"
    if file.exists() and not Workdir(name).holds_run:
        return storage.read_json(file)
    return open_model(name).config
