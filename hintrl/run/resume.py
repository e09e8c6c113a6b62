"""Refuses to resume a run under settings that would make it another experiment."""

import json
from collections.abc import Container, Mapping
from typing import Any

from hintrl.errors import HintRLError
from hintrl.run.checkpoints import saved_steps
from hintrl.run.workdir import Workdir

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
# Defaults that have changed, as (then, now), by the slice of the recipe that has them.
CHANGED_DEFAULTS = {"v5e-1": {"lora.rank": (0, 16), "optim.learning_rate": (1e-6, 2e-5)}}


def kept_from_start(workdir: Workdir, config: Mapping[str, Any], overridden: Container[str]) -> dict[str, Any]:
    """A run keeps the type that `auto` gave on its first machine, and the defaults that its recipe had then."""
    if not workdir.holds_run:
        return {}
    stored, changed = workdir.read_record()["config"], CHANGED_DEFAULTS.get(config["tpu"], {})
    keys = [key for key, values in changed.items() if (stored[key], config[key]) == values and key not in overridden]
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
