"""Resuming: what a run keeps, which changes are refused, and the record of each version of the user's code."""

import difflib
import hashlib
from collections.abc import Container, Mapping
from typing import Any

from hintrl.errors import Outdated
from hintrl.keys import DEFAULTS, has_role, outside_mix, with_role
from hintrl.support import storage
from hintrl.support.code_digest import code_digest
from hintrl.support.credentials import hidden_in_text
from hintrl.support.logs import log
from hintrl.support.options import Role
from hintrl.support.plugins import Source, load_function, source_of
from hintrl.workdir import migrations
from hintrl.workdir.checkpoints import last_step, saved_steps
from hintrl.workdir.files import Workdir
from hintrl.workdir.identity import CODE, Identity, differences, functions_in
from hintrl.workdir.metrics import Budget, counts_flops, totals_after

MOST_LINES = 40
Versions = dict[str, list[dict[str, Any]]]  # by config key, oldest first


def kept_from_start(workdir: Workdir, config: Mapping[str, Any], overridden: Container[str]) -> dict[str, Any]:
    """The stored values that a run keeps: the defaults that it began under, and the type that `auto` gave it."""
    if not workdir.holds_run:
        return {}
    record = workdir.read_record()
    stored = record["config"]
    kept = migrations.earlier_defaults(record, config, overridden)
    if config["model.dtype"] == "auto":
        kept["model.dtype"] = stored["model.dtype"]
    return {**kept, **_kept_retention(stored, config, overridden)}


def _kept_retention(stored: Mapping[str, Any], config: Mapping[str, Any], overridden: Container[str]) -> dict[str, Any]:
    """The stored keys that say which checkpoints to keep. Neither a flag left out nor a recipe may delete any."""
    kept = {}
    for key, default in with_role(DEFAULTS, Role.STICKY).items():
        is_unasked = config[key] == default or (key == "checkpoint.keep_last" and config[key] < stored[key])
        if key not in overridden and is_unasked and config[key] != stored[key]:
            log.info("The run keeps its %s of %s. Override that key to change it.", key, stored[key])
            kept[key] = stored[key]
    return kept


def has_trained(workdir: Workdir) -> bool:
    """Whether the workdir holds a step of training. Until it does, any config may take it over."""
    return workdir.holds_run and bool(saved_steps(workdir.checkpoints) or len(workdir.read_metrics()) > 1)


def stored_identity(record: Mapping[str, Any]) -> Identity:
    return {**record["config"], **record["inputs"], **record["identity"]}


def check_resumable(workdir: Workdir, identity: Identity) -> None:
    """Raises Outdated unless a run that has trained may go on as `identity`, as it may after an edit to code."""
    record = workdir.read_record()
    mendable = migrations.mendable_keys(record)

    def is_free(key: str) -> bool:
        if key in record["inputs"]:  # a model or a file may move, but here its key stands for its contents
            return False
        return key.startswith(CODE) or has_role(key, Role.RESUMABLE | Role.NEUTRAL) or outside_mix(key) in mendable

    def defining(whole: Identity) -> Identity:
        return {key: value for key, value in whole.items() if not is_free(key)}

    found = differences(defining(stored_identity(record)), defining(identity))
    if found:
        raise Outdated(
            f"{workdir.path} holds a run with other settings:",
            f"Use a new --workdir. To start it from this run's weights, add --config.model.path={workdir.path}.",
            found,
        )


def check_within_budget(workdir: Workdir, config: Mapping[str, Any]) -> None:
    """Raises Outdated if a run with this budget would have ended before the step that this one has reached."""
    step = last_step(workdir.checkpoints)
    budget = with_role(config, Role.BUDGET)
    if not step or with_role(workdir.read_record()["config"], Role.BUDGET) == budget:
        return
    rows = workdir.read_metrics()
    if config["max_flops"] and not counts_flops(rows):
        raise Outdated(f"{workdir.path} has steps whose FLOPs were not counted.", "max_flops needs a new run.")
    spent = totals_after({}, [row for row in rows if row["step"] < step])
    if step > config["steps"] or Budget(**budget).share(step - 1, spent) >= 1:
        limits = " or ".join(f"{key}={limit}" for key, limit in budget.items() if limit)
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


def keep_sources(workdir: Workdir, config: Mapping[str, Any], step: int) -> Versions:
    """The versions of each function, with today's stored if it is new. `step` is the first that today's will train."""
    stored: Versions = workdir.read_record()["source"] if workdir.holds_run else {}
    kept = {}
    for key, reference in functions_in(config).items():
        function = load_function(reference, key)
        source = source_of(function)
        if source:
            earlier = [version for version in stored.get(key, []) if version["from_step"] < step]
            kept[key] = _with_version(workdir, key, source, code_digest(function), earlier, step)
    return kept


def edited_functions(workdir: Workdir, config: Mapping[str, Any]) -> list[str]:
    """The config's functions whose code is not what trained the run's last steps."""
    record = workdir.read_record()
    edited = []
    for key, reference in functions_in(config).items():
        function = load_function(reference, key)
        source = source_of(function)
        has_other_digest = record["identity"].get(CODE + reference) not in (None, code_digest(function))
        if has_other_digest or (source and migrations.file_was_edited(record, key, _file_of(key, source))):
            edited.append(reference)
    return list(dict.fromkeys(edited))


def _with_version(
    workdir: Workdir, key: str, source: Source, code: str, earlier: list[dict[str, Any]], step: int
) -> list[dict[str, Any]]:
    file = _file_of(key, source)
    if earlier and earlier[-1]["file"] == file and earlier[-1].get("code", code) == code:
        return earlier
    text = hidden_in_text(source.whole)
    if earlier:
        _show_change(workdir, key, earlier[-1]["file"], text, step)
    (workdir.path / "source").mkdir(exist_ok=True)
    storage.write_whole(workdir.path / file, text)
    return [*earlier, {"from_step": step, "file": file, "function": _digest(source.own), "code": code}]


def _file_of(key: str, source: Source) -> str:
    return f"source/{key}.{_digest(source.whole)}.py"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _show_change(workdir: Workdir, key: str, earlier: str, now: str, step: int) -> None:
    stored = (workdir.path / earlier).read_bytes().decode() if (workdir.path / earlier).exists() else ""
    before = hidden_in_text(stored)  # whatever was stored, no key is printed
    lines = list(difflib.unified_diff(before.splitlines(), now.splitlines(), earlier, "now", n=1, lineterm=""))
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = ["..."]
    shown = "\n".join(lines) or "The change is in a hidden value, or in other code that it uses."
    log.warning(
        "The source of %s has changed. config.json records that the new one trains from step %d.\n%s", key, step, shown
    )
