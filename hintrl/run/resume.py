"""Refuses to resume a run that has become another experiment, and keeps what it began with."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

from hintrl.data.earlier import warn_of_better_reading
from hintrl.errors import Outdated
from hintrl.run.budget import Budget
from hintrl.run.checkpoints import saved_steps
from hintrl.run.code import edited_functions
from hintrl.run.identity import CODE, Identity, differences
from hintrl.run.metrics import totals_after
from hintrl.run.workdir import FIXED_SPLIT, Workdir
from hintrl.support.keys import outside_mix
from hintrl.support.logs import log
from hintrl.support.plugins import each_reference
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
BUDGET_KEYS = ("steps", "max_sampled_tokens", "max_hours")
RETENTION_DEFAULTS = {"checkpoint.keep_last": 2, "checkpoint.keep_best": True, "checkpoint.keep_every_steps": 0}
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
    return {**kept, **_kept_retention(stored, config, overridden)}


def _kept_retention(stored: Mapping[str, Any], config: Mapping[str, Any], overridden: Container[str]) -> dict[str, Any]:
    """Leaving a flag out must not delete checkpoints. A recipe that keeps fewer is no request to."""
    kept = {}
    for key, default in RETENTION_DEFAULTS.items():
        is_unasked = config[key] == default or (key == "checkpoint.keep_last" and config[key] < stored[key])
        if key not in overridden and is_unasked and config[key] != stored[key]:
            log.info("The run keeps its %s of %s. Override that key to change it.", key, stored[key])
            kept[key] = stored[key]
    return kept


def has_trained(workdir: Workdir) -> bool:
    """Until it has, nothing can be mixed up."""
    return workdir.holds_run and bool(saved_steps(workdir.checkpoints) or len(workdir.read_metrics()) > 1)


def stored_identity(record: Mapping[str, Any]) -> Identity:
    return {**record["config"], **record["inputs"], **record["identity"]}


def check_resumable(
    workdir: Workdir, identity: Identity, earlier_inputs: Callable[[], Iterable[Mapping[str, str]]] = tuple
) -> None:
    """Raises Outdated unless the run may go on as `identity`, which it may after an edit to the user's code.

    `earlier_inputs` gives the data's fingerprints under each way in which earlier releases read it.
    """
    if not has_trained(workdir):
        return
    record = workdir.read_record()
    inputs = record["inputs"]
    if any(inputs.get(key, identity[key]) != identity[key] for key in ("data.train", "data.eval")):
        then = next((found for found in earlier_inputs() if found.items() <= inputs.items()), {})
        if then:
            warn_of_better_reading("The data", "this run")
        identity = {**identity, **then}

    free = (CODE, *FREE_TO_CHANGE, *_faults_to_mend(record))

    def defining(whole: Identity) -> Identity:
        return {key: x for key, x in whole.items() if key in inputs or not outside_mix(key).startswith(free)}

    found = differences(defining(stored_identity(record)), defining(identity))
    if found:
        raise Outdated(
            f"{workdir.path} holds a run with other settings:",
            f"Use a new --workdir. To start it from this run's weights, add --config.model.path={workdir.path}.",
            found,
        )


def check_within_budget(workdir: Workdir, config: Mapping[str, Any]) -> None:
    """Raises Outdated if a run with this budget would have ended before the step that this one has reached."""
    step = max(saved_steps(workdir.checkpoints), default=0)
    if not step or all(workdir.read_record()["config"][key] == config[key] for key in BUDGET_KEYS):
        return
    spent = totals_after({}, [row for row in workdir.read_metrics() if row["step"] < step])
    if step > config["steps"] or Budget(*(config[key] for key in BUDGET_KEYS)).share(step - 1, spent) >= 1:
        limits = " or ".join(f"{key}={config[key]}" for key in BUDGET_KEYS if config[key])
        raise Outdated(
            f"{workdir.path} is already at step {step}, beyond {limits}.", "A smaller budget needs a new run."
        )


def check_current(workdir: Workdir, config: Mapping[str, Any]) -> None:
    """Raises Outdated if the run has outgrown this budget, or trained with other code of the user's.

    `train` goes on after an edit, but a comparison must not pass such a run off as one of today's code.
    """
    check_within_budget(workdir, config)
    edited = edited_functions(workdir, config) if has_trained(workdir) else []
    if edited:
        raise Outdated(
            f"{workdir.path} was trained before an edit to {', '.join(edited)}.",
            "Move it away to train it afresh, or use a new --out.",
        )


def had_undecided_sum(record: Mapping[str, Any]) -> bool:
    """Whether an earlier release's run may have counted a response as correct because its rewards added up to 1."""
    config = record["config"]
    rewards = [x for key, x in config.items() if outside_mix(key) in ("reward.function", "task.environment")]
    is_named = any(x for key, x in config.items() if outside_mix(key) == "reward.correct_by")
    is_marked = any(x is not None for key, x in config.items() if outside_mix(key) == "reward.correct_at")
    return sum(len(each_reference(x)) for x in rewards) > 1 and not (is_named or is_marked) and _is_earlier(record)


def _is_earlier(record: Mapping[str, Any]) -> bool:
    """Whether only earlier releases have trained it."""
    return record["defaults"] < FIXED_SPLIT and not record["identity"]


def _faults_to_mend(record: Mapping[str, Any]) -> list[str]:
    """The keys that an earlier release's run may change once, since their defaults were wrong."""
    if not _is_earlier(record):
        return []
    config = record["config"]
    may_change = {
        "leaks.drop": not config["leaks.drop"],
        "reward.correct_by": had_undecided_sum(record),
        "reward.correct_at": config["reward.correct_at"] is None,  # an explicit 1 was stored as the default was
    }
    return [key for key, is_free in may_change.items() if is_free]
