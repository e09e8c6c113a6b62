"""Refuses to resume a run under settings that would make it another experiment."""

import json
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

from hintrl.data.earlier import warn_of_better_reading
from hintrl.errors import HintRLError
from hintrl.run.checkpoints import saved_steps
from hintrl.run.workdir import Workdir
from hintrl.support.keys import outside_mix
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
    "teacher.thinking_tokens",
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
    "reward.wait_tokens",
    "task.tool_seconds",
    "task.concurrency",
    "task.wait_tokens",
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


class Change(NamedTuple):
    """Of a recipe's or a method's default."""

    then: Any
    now: Any
    since: int = 2  # the first DEFAULTS_VERSION that has the new value


CHANGED_DEFAULTS = {
    "lora.rank": Change(0, 16),
    "optim.learning_rate": Change(1e-6, 2e-5),
    "optim.weight_decay": Change(0, 0.01),
    "loss.dual_clip": Change(0, 3),
    "rollout.group_size": Change(8, 4),
    "data.train": Change("hf:open-r1/OpenR1-Math-220k:default@train", "hf://datasets/baohao/sage_train/train.parquet"),
    "method.diagnose_template": Change(ANY, wording.DIAGNOSE),
    "method.draft_template": Change(ANY, wording.DRAFT),
    "method.judge_template": Change(ANY, wording.JUDGE),
    "method.repair_template": Change(ANY, wording.REPAIR),
    "reward.wait_tokens": Change(1, 256, since=3),
    "mesh.tensor": Change(ANY, 0, since=3),
    "data.chats": Change(False, True, since=4),
    "data.supervised": Change(False, True, since=4),
}


def kept_from_start(workdir: Workdir, config: Mapping[str, Any], overridden: Container[str]) -> dict[str, Any]:
    """The stored values that a run keeps: the defaults that it began under, and the type that `auto` gave it."""
    if not workdir.holds_run:
        return {}
    record = workdir.read_record()
    stored = record["config"]
    kept = {}
    for key, change in CHANGED_DEFAULTS.items():
        began_before = record["defaults"] < change.since
        is_default_now = key not in overridden and config.get(key) == change.now
        was_default_then = stored.get(key, change.now) != change.now and change.then in (ANY, stored[key])
        if began_before and is_default_now and was_default_then:
            kept[key] = stored[key]
    if config["mesh.fsdp"] and config["mesh.fsdp"] != stored["mesh.fsdp"]:  # the user is moving it to another mesh
        kept.pop("mesh.tensor", None)
    if kept:
        log.info("The run keeps the earlier defaults that it started with, for %s.", ", ".join(kept))
    if config["model.dtype"] == "auto":
        kept["model.dtype"] = stored["model.dtype"]
    return kept


def check_resumable(
    workdir: Workdir,
    config: Mapping[str, Any],
    inputs: Mapping[str, str],
    earlier_inputs: Callable[[], Iterable[Mapping[str, str]]] = tuple,
) -> None:
    """`config` has dotted keys. `inputs` maps the keys that name the model and data to their fingerprints.

    `earlier_inputs` gives the data's fingerprints under each way in which earlier releases read it.
    """
    has_trained = workdir.holds_run and (saved_steps(workdir.checkpoints) or len(workdir.read_metrics()) > 1)
    if not has_trained:
        return  # nothing can be mixed up
    record = workdir.read_record()
    stored = record["config"]
    config = json.loads(json.dumps(config))  # as it would be stored

    data_differs = any(record["inputs"].get(key, x) != x for key, x in inputs.items() if key.startswith("data."))
    if data_differs:
        then = next((found for found in earlier_inputs() if found.items() <= record["inputs"].items()), {})
        if then:
            warn_of_better_reading("The data", "this run")
        inputs = {**inputs, **then}

    differences = []
    for key, fingerprint in inputs.items():
        stored_fingerprint = record["inputs"].get(key, fingerprint)
        if stored_fingerprint != fingerprint:
            differences.append(
                f"{key}: was {stored[key]!r} ({stored_fingerprint}), now {config[key]!r} ({fingerprint})"
            )
    of_a_mix = {key: None for key in (*stored, *config) if key.startswith("mix.")}  # these come and go
    now = {**of_a_mix, **config}
    for key, value in {**of_a_mix, **stored}.items():
        if now.get(key, value) != value and not outside_mix(key).startswith(FREE_TO_CHANGE):
            differences.append(f"{key}: was {value!r}, now {now[key]!r}")
    if differences:
        raise HintRLError(
            f"{workdir.path} holds a run with other settings:\n  " + "\n  ".join(differences) + "\n"
            f"Use a new --workdir. To start it from this run's weights, add --config.model.path={workdir.path}."
        )
