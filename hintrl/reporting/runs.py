"""Finds the runs in a report's folders, with their scores, and groups those that differ only in their seed."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hintrl.data.order import CHATS
from hintrl.errors import HintRLError
from hintrl.evaluation.store import FORMAT
from hintrl.keys import has_role
from hintrl.reporting.manifest import manifest_in
from hintrl.support import storage
from hintrl.support.logs import log
from hintrl.support.options import Role
from hintrl.support.seeding import derive_seed
from hintrl.text.templates import cut_middle
from hintrl.workdir import migrations
from hintrl.workdir.files import Workdir
from hintrl.workdir.identity import CODE, EVALUATED_ROWS, TRAINED_ROWS, Identity, checkpoint_in, scoring_of
from hintrl.workdir.resume import stored_identity

_CONFIG_KEYS = {
    **{name: f"eval.{name}" for name in ("repeats", "temperature", "max_new_tokens")},
    **{name: f"rollout.{name}" for name in ("top_p", "top_k")},
}
Folders = storage.Name | Sequence[storage.Name] | Mapping[str, storage.Name | Sequence[storage.Name]]
EVALUATION, UNTRAINED = "eval", "untrained"  # folders: in a workdir, and beside a sweep's workdirs


class StoredScore(NamedTuple):
    """One model's result on one task."""

    by_problem: dict[str, float]
    step: int | str  # or the model's name, if it is no checkpoint
    scoring: Identity
    model: str  # its fingerprint
    rewards: dict[str, float]  # by problem, where a judge or the user's code gave any
    lenient: dict[str, float]  # by problem, where answers are extracted
    pass_at: dict[int, float]  # by the number of tries
    by_level: dict[str, float]
    distribution: str | None  # in or out


def read_benchmarks(folder: storage.Path, run_id: str = "") -> dict[str, StoredScore]:
    """The scores in an evaluation's folder, by task.

    Without a `run_id` the folder is the untrained model's, which is every run's step 0.
    """
    file = folder / "results.json"
    results = storage.read_versioned(file, FORMAT) if file.exists() else {"tasks": {}}
    found = {}
    for name, stored in results["tasks"].items():
        task = migrations.current_result(stored)
        model = task["sampling"].get("model", "")
        step, its_run = checkpoint_in(model) or (results.get("model", ""), run_id)
        fault = task["fault"]
        if task["shares"].get("checker_error") == 1:
            fault = "the checker failed"
        if run_id and its_run != run_id:
            fault = "it is that of another run's checkpoint"
        if fault:
            log.warning("%s has no score for %s: %s.", file, name, fault)
            continue
        found[name] = StoredScore(
            by_problem=task["by_problem"],
            step=step if run_id else 0,
            scoring=_scoring_of(task),
            model=model,
            rewards=task.get("reward_by_problem", {}),
            lenient=task.get("lenient_by_problem", {}),
            pass_at={
                int(score.removeprefix("pass@")): x["mean"]
                for score, x in task.get("scores", {}).items()
                if score.startswith("pass@")
            },
            by_level={level: x["mean"] for level, x in task.get("by_level", {}).items()},
            distribution=task.get("distribution"),
        )
    return found


def _scoring_of(task: dict[str, Any]) -> Identity:
    grading = task["grading"]
    identity = {_CONFIG_KEYS.get(key, key): x for key, x in task["sampling"].items()}
    identity |= {key if key.startswith((CODE, "judge.")) else f"reward.{key}": x for key, x in grading.items()}
    identity["data.eval"] = f"{len(task['by_problem'])} of {grading.get('answers')}"
    if "rows" in task:
        identity[EVALUATED_ROWS] = task["rows"]
    return scoring_of(identity)


class Folder(NamedTuple):
    path: storage.Path
    name: str = ""  # for the legend


def named_folders(given: Folders) -> list[Folder]:
    if isinstance(given, Mapping):
        return [Folder(storage.locate(path), name) for name, paths in given.items() for path in _each(paths)]
    return [_parsed(entry) for entry in _each(given)]


def workdirs_in(folder: storage.Path) -> list[Workdir]:
    """The folder itself if it is one, or else those directly inside it. An experiment's are those that it lists."""
    if Workdir(folder).holds_run:
        return [Workdir(folder)]
    inside = storage.children(folder) if folder.is_dir() else []
    inside = [folder / name for name in manifest_in(folder).arms] or inside
    return [Workdir(path) for path in inside if path.is_dir() and Workdir(path).holds_run]


def _each(paths: storage.Name | Sequence[storage.Name]) -> Sequence[storage.Name]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def _parsed(entry: storage.Name) -> Folder:
    """The folder that `NAME=DIR` or `DIR` names.

    A sweep's workdirs have = in their own names, so a folder that exists comes first.
    """
    name, equals, path = os.fspath(entry).partition("=")
    is_named = isinstance(entry, str) and equals and "/" not in name and not os.path.exists(entry)
    return Folder(storage.locate(path), name) if is_named else Folder(storage.locate(entry))


@dataclass(frozen=True)
class Run:
    name: str  # of its folder
    given_name: str  # for the legend, if the user gave one
    workdir: Workdir
    config: dict[str, Any]
    inputs: dict[str, str]
    rows: list[dict[str, float]]
    benchmarks: dict[str, StoredScore]
    totals: dict[str, float]
    source: dict[str, Any]  # the versions of the user's code
    identity: Identity
    split_seed: int
    earlier: list["Run"]  # the stages of an experiment that led up to it

    @property
    def stages(self) -> list["Run"]:
        return [*self.earlier, self]

    @property
    def initial_model(self) -> str:
        """The fingerprint of the model that its first stage started from."""
        return self.stages[0].inputs["model.path"]

    def spent(self, metric: str) -> float:
        """The total of a summed metric, over all stages."""
        return sum(stage.totals[metric] for stage in self.stages)

    @property
    def scoring(self) -> Identity:
        """What its held-out scores came from, beside its weights."""
        return scoring_of(self.identity)


@dataclass(frozen=True)
class Arm:
    label: str
    runs: list[Run]

    def name_of(self, run: Run) -> str:
        return f"{self.label}, seed {run.config['seed']}" if len(self.runs) > 1 else self.label


def find_runs(folders: Sequence[Folder]) -> list[Run]:
    """The runs in the folders, each of which is a workdir or holds some."""
    found: dict[storage.Path, tuple[Workdir, str]] = {}
    for folder in folders:
        workdirs = workdirs_in(folder.path)
        if not workdirs:
            raise HintRLError(f"{folder.path} is not a hintrl workdir, and holds none.")
        for workdir in workdirs:
            path = storage.absolute(workdir.path)
            if folder.name or path not in found:
                found[path] = workdir, folder.name

    names = [path.name for path in found]
    runs = []
    for path, (workdir, given_name) in found.items():
        manifest = manifest_in(path.parent)
        stages = [Workdir(path.parent / stage) for stage in manifest.stages.get(path.name, ())]
        earlier = [_read_run(stage, stage.path.name, "", []) for stage in stages]
        name = path.name if names.count(path.name) == 1 else str(workdir.path)
        runs.append(_read_run(workdir, name, given_name or manifest.arms.get(path.name, ""), earlier))
    return runs


def _read_run(workdir: Workdir, name: str, given_name: str, earlier: list[Run]) -> Run:
    record = workdir.read_record()
    rows = workdir.read_metrics()
    return Run(
        name=name,
        given_name=given_name,
        workdir=workdir,
        config=record["config"],
        inputs=record["inputs"],
        rows=rows,
        benchmarks=read_benchmarks(workdir.path / EVALUATION, record["run_id"]),
        totals=workdir.totals(rows),
        source=record["source"],
        identity=stored_identity(record),
        split_seed=record["split_seed"],
        earlier=earlier,
    )


def group_by_seed(runs: Sequence[Run]) -> list[Arm]:
    """Runs form one arm if they have one name, or none, and differ only in their seed."""
    grouped: dict[str, list[Run]] = {}
    for run in runs:
        grouped.setdefault(json.dumps([run.given_name, _experiment(run, runs)], sort_keys=True), []).append(run)
    firsts = [members[0] for members in grouped.values()]

    arms: list[Arm] = []
    for members in grouped.values():
        label = _label(members[0], firsts, runs)
        by_seed = {run.config["seed"]: run for run in sorted(members, key=lambda run: len(run.rows))}
        copies = [run.name for run in members if run is not by_seed[run.config["seed"]]]
        if copies:
            log.warning("%s: left out, since another run of %s has the same seed.", ", ".join(copies), label)
        taken = sum(arm.label.partition(" #")[0] == label for arm in arms)
        arms.append(Arm(f"{label} #{taken + 1}" if taken else label, [by_seed[seed] for seed in sorted(by_seed)]))
    return arms


def _label(run: Run, one_of_each_arm: Sequence[Run], runs: Sequence[Run]) -> str:
    """Its given name or its method, and whatever tells it from the other arms that are called so."""
    namesakes = [other for other in one_of_each_arm if other.given_name == run.given_name]
    if run.given_name and len(namesakes) == 1:
        return run.given_name
    method = run.config["method_name"]
    own = _experiment(run, runs)
    rivals = [_experiment(other, runs) for other in namesakes if other.config["method_name"] == method]
    keys = [key for key in own if any(rival.get(key) != own[key] for rival in rivals)]
    if {"data.train", "data.eval"} & set(keys):  # their names say more than the fingerprint
        keys = [key for key in keys if key != "data"]
    label = " ".join([method, *(f"{key}={cut_middle(str(own[key]), 47)}" for key in keys)])
    return f"{run.given_name}: {label}" if run.given_name else label


def config_differences(arms: Sequence[Arm]) -> list[list[str]]:
    """A row for each key that differs between runs. A method's own options count where two runs have them."""
    table = []
    for key in sorted({key for arm in arms for run in arm.runs for key in run.config} - {"method_function"}):
        cells = [list(dict.fromkeys(str(run.config[key]) for run in arm.runs if key in run.config)) for arm in arms]
        if len({value for cell in cells for value in cell}) > 1:
            table.append([key, *(", ".join(cell) for cell in cells)])
    return table


def _experiment(run: Run, runs: Sequence[Run]) -> dict[str, Any]:
    """What tells a run from another experiment, of that which all its namesakes among `runs` have recorded."""
    peers = [other for other in runs if other.config["method_name"] == run.config["method_name"]]
    defining = {key: x for key, x in run.config.items() if not has_role(key, Role.NEUTRAL)}
    del defining["seed"], defining["data.supervised"]
    # The keys for chats count only where there are chats, which the fingerprint says.
    defining["data.chats"] = CHATS in run.inputs.get("data.train", "")
    if not any(other.totals["hints/leaked"] for other in peers):
        del defining["leaks.drop"]

    data = []
    # Where the held-out tenth follows the seed, so do the fingerprints.
    if run.config["data.eval"] or not any(other.split_seed for other in peers):
        data = [run.inputs.get(key, "") for key in ("data.train", "data.eval")]
        if all(TRAINED_ROWS in other.identity for other in peers):
            data += [run.identity[TRAINED_ROWS], run.identity[EVALUATED_ROWS]]
    versions = [version for other in peers for all_ in other.source.values() for version in all_]
    digest = migrations.common_digest(versions)
    code = {f"{key}'s source": "+".join(dict.fromkeys(x[digest][:8] for x in all_)) for key, all_ in run.source.items()}
    judges = {key: fingerprint for key, fingerprint in run.inputs.items() if key.endswith("reward.judge")}
    return {
        **defining,
        **judges,
        "model.path": run.initial_model,
        "stages": "+".join(stage.config["method_name"] for stage in run.stages),
        "data": f"{derive_seed(*data):016x}"[:8],
        **code,
    }
