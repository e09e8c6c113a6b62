"""Finds runs, and groups those that differ only in their seed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hintrl.data.order import CHATS
from hintrl.errors import HintRLError
from hintrl.evaluation.store import FORMAT
from hintrl.run.workdir import Workdir
from hintrl.support import storage
from hintrl.support.keys import outside_mix
from hintrl.support.logs import log
from hintrl.text.templates import cut_middle

EVALUATION, UNTRAINED = "eval", "untrained"  # folders: in a workdir, and beside a sweep's workdirs
# These change a result by rounding at most. Runs that differ in any other key are different experiments.
NO_EFFECT = (
    *("seed", "checkpoint.", "transcripts.", "trackers.", "mesh.", "tpu", "profile_step", "eval.every_steps"),
    *("model.remat", "model.attention", "reward.workers", "reward.unsafe_code", "data.root", "loss.log_entropy"),
    *("rollout.slots", "rollout.pool_tokens", "rollout.prefill_batch", "rollout.chunk_tokens", "rollout.max_requests"),
    *("optim.buffer_tokens", "optim.micro_batch_", "optim.logit_chunk", "optim.max_skipped_updates"),
    *("teacher.api_key_env", "teacher.concurrency", "teacher.slots", "teacher.wait_tokens", "teacher.max_failed_steps"),
    *("reward.wait_tokens", "task.wait_tokens", "task.concurrency"),
    *("data.chats", "data.supervised"),  # these count only where there are chats, which the fingerprint says
)


@dataclass(frozen=True)
class Run:
    name: str
    workdir: Workdir
    config: dict[str, Any]
    inputs: dict[str, str]
    rows: list[dict[str, float]]
    benchmarks: dict[str, Any]
    totals: dict[str, float]
    source: dict[str, Any]  # the versions of the user's code


@dataclass(frozen=True)
class Arm:
    label: str
    runs: list[Run]


def read_benchmarks(folder: storage.Path) -> dict[str, Any]:
    file = folder / "results.json"
    tasks = storage.read_versioned(file, FORMAT)["tasks"] if file.exists() else {}
    if unscored := [name for name, task in tasks.items() if task["shares"].get("checker_error") == 1]:
        log.warning("%s has no score for %s, on which the checker failed.", file, ", ".join(unscored))
    return {name: task for name, task in tasks.items() if name not in unscored}


def find_runs(folders: Sequence[storage.Path]) -> list[Run]:
    """Each folder is a workdir, or holds some."""
    found: dict[storage.Path, Workdir] = {}
    for folder in folders:
        inside = [folder] if Workdir(folder).holds_run or not folder.is_dir() else storage.children(folder)
        workdirs = [Workdir(path) for path in inside if path.is_dir() and Workdir(path).holds_run]
        if not workdirs:
            raise HintRLError(f"{folder} is not a hintrl workdir, and holds none.")
        found |= {storage.absolute(workdir.path): workdir for workdir in workdirs}
    names, runs = [path.name for path in found], []
    for path, workdir in found.items():
        record, name = workdir.read_record(), path.name if names.count(path.name) == 1 else str(workdir.path)
        rows, benchmarks = workdir.read_metrics(), read_benchmarks(path / EVALUATION)
        found_out = rows, benchmarks, workdir.totals(rows), record.get("source", {})
        runs.append(Run(name, workdir, record["config"], record["inputs"], *found_out))
    return runs


def group_by_seed(runs: Sequence[Run]) -> list[Arm]:
    """An arm is labelled by its method, and by whatever tells it from the method's other arms."""
    grouped: dict[str, list[Run]] = {}
    for run in runs:
        grouped.setdefault(json.dumps(_experiment(run), sort_keys=True), []).append(run)
    arms: list[Arm] = []
    for members in grouped.values():
        own, method = _experiment(members[0]), members[0].config["method_name"]
        rivals = [_experiment(other[0]) for other in grouped.values() if other[0].config["method_name"] == method]
        keys = [key for key in own if any(rival.get(key) != own[key] for rival in rivals)]
        keys = [key for key in keys if key != "data" or not {"data.train", "data.eval"} & set(keys)]
        label = " ".join([method, *(f"{key}={cut_middle(str(own[key]), 47)}" for key in keys)])
        by_seed = {run.config["seed"]: run for run in sorted(members, key=lambda run: len(run.rows))}
        if copies := [run.name for run in members if run is not by_seed[run.config["seed"]]]:
            log.warning("%s: left out, since another run of %s has the same seed.", ", ".join(copies), label)
        taken = sum(arm.label.partition(" #")[0] == label for arm in arms)
        arms.append(Arm(f"{label} #{taken + 1}" if taken else label, [by_seed[seed] for seed in sorted(by_seed)]))
    return arms


def config_differences(arms: Sequence[Arm]) -> list[list[str]]:
    """A row for each key that differs between runs. A method's own options count where two runs have them."""
    table = []
    for key in sorted({key for arm in arms for run in arm.runs for key in run.config} - {"method_function"}):
        cells = [list(dict.fromkeys(str(run.config[key]) for run in arm.runs if key in run.config)) for arm in arms]
        if len({value for cell in cells for value in cell}) > 1:
            table.append([key, *(", ".join(cell) for cell in cells)])
    return table


def _experiment(run: Run) -> dict[str, Any]:
    """A held-out split follows the seed, so the data's fingerprint counts only where there is none."""
    defining = {key: x for key, x in run.config.items() if not outside_mix(key).startswith(NO_EFFECT)}
    defining["data.chats"] = CHATS in run.inputs.get("data.train", "")
    data = [run.inputs.get(key, "")[-8:] for key in ("data.train", "data.eval") if run.config["data.eval"]]
    code = {f"{key}'s source": "+".join(dict.fromkeys(x["function"] for x in all_)) for key, all_ in run.source.items()}
    return {**defining, "model.path": run.inputs["model.path"], "data": "/".join(data), **code}
