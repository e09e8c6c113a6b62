"""Refuses to resume a run under settings that would make it another experiment."""

import json
from collections.abc import Container, Mapping
from typing import Any

from hintrl.errors import HintRLError
from hintrl.run.checkpoints import saved_steps
from hintrl.run.workdir import DEFAULTS_VERSION, Workdir
from hintrl.support.logs import log
from hintrl.teaching import wording

# These change how long or how fast a run goes, or what it records. Paths may move: their contents are compared.
FREE_TO_CHANGE = (
    "steps",
    "max_sampled_tokens",
    "max_hours",
    "teacher.wait_tokens",
    "teacher.url",
    "teacher.api_key_env",
    "teacher.concurrency",
    "teacher.deadline_seconds",
    "teacher.retries",
    "teacher.max_failed_steps",
    "teacher.slots",
    "checkpoint.",
    "transcripts.",
    "mesh.",
    "eval.every_steps",
    "model.path",
    "loss.teacher_model",
    "loss.log_entropy",
    "model.remat",
    "model.attention",
    "tpu",
    "profile_step",
    "trackers.",
    "data.train",
    "data.eval",
    "data.root",
    "data.encoding",
    "reward.workers",
    "reward.unsafe_code",
    "reward.timeout_seconds",
    "reward.function_seconds",
    "rollout.max_requests",
    "rollout.slots",
    "rollout.pool_tokens",
    "rollout.prefill_batch",
    "rollout.chunk_tokens",
    "optim.buffer_tokens",
    "optim.micro_batch_",
    "optim.logit_chunk",
    "optim.max_skipped_updates",
)
ANY = object()
# Defaults of a recipe or a method that have changed since a release, as (then, now).
CHANGED_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "lora.rank": (0, 16),
    "optim.learning_rate": (1e-6, 2e-5),
    "optim.weight_decay": (0, 0.01),
    "loss.dual_clip": (0, 3),
    "rollout.group_size": (8, 4),
    "data.train": ("hf:open-r1/OpenR1-Math-220k:default@train", "hf://datasets/baohao/sage_train/train.parquet"),
    "method.diagnose_template": (ANY, wording.DIAGNOSE),
    "method.draft_template": (ANY, wording.DRAFT),
    "method.judge_template": (ANY, wording.JUDGE),
    "method.repair_template": (ANY, wording.REPAIR),
}


def kept_from_start(workdir: Workdir, config: Mapping[str, Any], overridden: Container[str]) -> dict[str, Any]:
    """A run keeps the type that `auto` gave on its first machine, and one from release 1 the defaults of that time."""
    if not workdir.holds_run:
        return {}
    stored = (record := workdir.read_record())["config"]
    keys = [
        key
        for key, (then, now) in CHANGED_DEFAULTS.items()
        if key not in overridden and config.get(key) == now != stored.get(key, now) and then in (ANY, stored[key])
        if record["defaults"] < DEFAULTS_VERSION
    ]
    if keys:
        log.info("The run keeps the earlier defaults that it started with, for %s.", ", ".join(keys))
    return {key: stored[key] for key in keys + ["model.dtype"] * (config["model.dtype"] == "auto")}


def check_resumable(workdir: Workdir, config: Mapping[str, Any], inputs: Mapping[str, str]) -> None:
    """`config` has dotted keys. `inputs` maps the keys that name the model and data to their fingerprints."""
    if not workdir.holds_run or not (saved_steps(workdir.checkpoints) or len(workdir.read_metrics()) > 1):
        return  # no step was trained, so nothing can be mixed up
    record = workdir.read_record()
    stored, config = record["config"], json.loads(json.dumps(config))
    differences = [
        f"{key}: was {stored[key]!r} ({record['inputs'][key]}), now {config[key]!r} ({inputs[key]})"
        for key in inputs
        if record["inputs"].get(key, inputs[key]) != inputs[key]
    ] + [
        f"{key}: was {stored[key]!r}, now {config[key]!r}"
        for key in stored
        if config.get(key, stored[key]) != stored[key] and not key.startswith(FREE_TO_CHANGE)
    ]
    if differences:
        raise HintRLError(
            f"{workdir.path} holds a run with other settings:\n  " + "\n  ".join(differences) + "\n"
            f"Use a new --workdir. To start it from this run's weights, add --config.model.path={workdir.path}."
        )
