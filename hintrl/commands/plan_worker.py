"""The process of `hintrl plan` that holds the TPU compiler."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jax.experimental import topologies
from ml_collections import ConfigDict

from hintrl import storage
from hintrl.commands.assembly import Blueprint, check_lengths
from hintrl.commands.plan import Plan
from hintrl.commands.teachers import has_local_teacher, local_teacher_config
from hintrl.config.loading import with_overrides
from hintrl.configs.backbones.sizes import SIZES
from hintrl.errors import HintRLError
from hintrl.logs import log, show_logs
from hintrl.model import hub, spec
from hintrl.parallel.layout import make_layout
from hintrl.planning.memory import Job, phases
from hintrl.run.sources import open_model
from hintrl.run.workdir import Workdir
from hintrl.slices import SLICES, Slice

MOST_TRIES = 4
ROOM_FOR_PROGRAMS = 0.8  # advice that leaves them less than a fifth of a chip is not worth compiling


def make_plan(config: ConfigDict, tpu: Slice, compiling: bool = True, hlo: str = "") -> Plan:
    """It stops compiling at the first program that does not fit."""
    job = _job(config, tpu)
    found = list(phases(job, compiling=False))
    if compiling and max(phase.resident for phase in found) <= tpu.chip.memory:
        for index, phase in enumerate(phases(job)):
            found[index] = phase
            if hlo:
                Path(hlo).mkdir(parents=True, exist_ok=True)
                Path(hlo, f"{phase.name.replace(' ', '_')}.txt").write_text(phase.hlo)
            if phase.resident + (phase.program or 0) > tpu.chip.memory:
                break
    rows = [{name: value for name, value in phase._asdict().items() if name != "hlo"} for phase in found]
    return Plan(tpu.name, dict(job.rule.policy.model.layout.mesh.shape), tpu.chip.memory, rows)


def advise(config: ConfigDict, tpu: Slice, failed: Plan) -> str:
    """Whatever it names has been compiled, and fits."""
    tries = 0
    for changes, other in _candidates(config, tpu, failed):
        changed = with_overrides(config, changes)
        if make_plan(changed, other, compiling=False).peak > ROOM_FOR_PROGRAMS * other.chip.memory:
            continue
        flags = " ".join([f"--tpu={other.name}", *(f"--config.{key}={value}" for key, value in changes.items())])
        log.info("It does not fit on %s. Trying %s", tpu.name, flags)
        if (tried := make_plan(changed, other)).fits:
            return f"This does, with {tried.free_share:.0%} free: {flags}"
        if (tries := tries + 1) == MOST_TRIES:
            break
    return "Nor does any setting that was tried. Lower rollout.max_new_tokens, or raise mesh.tensor on a larger chip."


def _candidates(config: ConfigDict, tpu: Slice, failed: Plan) -> Iterator[tuple[dict[str, Any], Slice]]:
    """First what leaves the experiment as it is, then LoRA, then larger slices."""
    worst = max(failed.phases, key=lambda phase: phase["resident"] + (phase["program"] or 0))["name"]
    lean = {
        "model.remat": True,
        "model.remat_policy": "nothing",
        "optim.buffer_tokens": config.prompt.max_tokens + config.rollout.max_new_tokens,
    }
    lean |= {"rollout.prefill_batch": 1, "rollout.slots": min(config.rollout.slots, 8), "model.dtype": "bfloat16"}
    lean = {key: value for key, value in lean.items() if config[key] != value}
    if lean:
        yield {key: x for key, x in lean.items() if key.startswith("rollout.") != (worst == "update")} or lean, tpu
    if not config.lora.rank:
        yield {**lean, "lora.rank": 16}, tpu
    whole_mesh = {"mesh.fsdp": 0} if config.mesh.fsdp else {}
    larger = [s for s in SLICES.values() if s.chips * s.chip.memory > tpu.chips * tpu.chip.memory]
    for other in sorted(larger, key=lambda s: (s.name != config.tpu, s.chip != tpu.chip, s.chip.memory, s.chips)):
        yield whole_mesh, other
        if has_local_teacher(config) and config.mesh.tensor < 8 <= other.chips:
            yield {**whole_mesh, "mesh.tensor": 8}, other


def _job(config: ConfigDict, tpu: Slice) -> Job:
    bounds = {"chips_per_host_bounds": (1, 1, 1)} if tpu.chips == 1 else {}
    devices = topologies.get_topology_desc(platform="tpu", topology_name=tpu.topology, **bounds).devices
    layout = make_layout(config.mesh.fsdp, config.mesh.tensor, devices)
    sizes = _spec(config.model.path, config.model.context, config.model.rope_theta)
    check_lengths(config, sizes)
    # No tokenizer is at hand. One id beyond the support keeps the mask on the logits in the program.
    policy, teacher = Blueprint(config, sizes, layout, sizes.vocab - 1, (0,)), None
    if has_local_teacher(config):
        sizes = _spec(config.teacher.model)
        teacher = Blueprint(local_teacher_config(config, sizes.context), sizes, layout, sizes.vocab - 1, (0,)).sampler()
    return Job(policy.rule, policy.batcher(lambda prompt: ()), policy.sampler(), teacher)


def _spec(name: str, context: int = 0, rope_theta: float = 0.0) -> spec.ModelSpec:
    """A folder needs only its config.json."""
    if name in SIZES or hub.is_hub_id(name):
        described = SIZES.get(name) or hub.fetch_config(name)
    elif (file := storage.locate(name) / "config.json").exists() and not Workdir(name).holds_run:
        described = storage.read_json(file)
    else:
        described = open_model(name).config
    return spec.read_spec(spec.with_overrides(described, context, rope_theta))


def main() -> None:
    show_logs()
    request = json.load(sys.stdin)
    try:
        config, tpu = with_overrides(ConfigDict(request["config"]), {}), SLICES[request["tpu"]]
        plan = make_plan(config, tpu, hlo=request["hlo"])
        answer = asdict(plan if plan.fits else replace(plan, advice=advise(config, tpu, plan)))
    except HintRLError as error:
        answer = {"error": str(error)}
    Path(request["answer"]).write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
