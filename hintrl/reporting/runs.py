"""Finds runs, and groups those that differ only in their seed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hintrl.errors import HintRLError
from hintrl.evaluation.store import FORMAT
from hintrl.run.resume import FREE_TO_CHANGE
from hintrl.run.workdir import Workdir
from hintrl.support import storage

EVALUATION, UNTRAINED = "eval", "untrained"  # folders: in a workdir, and beside a sweep's workdirs


@dataclass(frozen=True)
class Run:
    name: str
    workdir: Workdir
    config: dict[str, Any]
    inputs: dict[str, str]
    rows: list[dict[str, float]]
    benchmarks: dict[str, Any]


@dataclass(frozen=True)
class Arm:
    label: str
    runs: list[Run]


def read_benchmarks(folder: storage.Path) -> dict[str, Any]:
    file = folder / "results.json"
    return storage.read_versioned(file, FORMAT)["tasks"] if file.exists() else {}


def find_runs(folders: Sequence[storage.Path]) -> list[Run]:
    """Each folder is a workdir, or holds some."""
    found: dict[storage.Path, Workdir] = {}
    for folder in folders:
        inside = [folder] if Workdir(folder).holds_run or not folder.is_dir() else sorted(folder.iterdir())
        workdirs = [Workdir(path) for path in inside if path.is_dir() and Workdir(path).holds_run]
        if not workdirs:
            raise HintRLError(f"{folder} is not a hintrl workdir, and holds none.")
        found |= {storage.absolute(workdir.path): workdir for workdir in workdirs}
    names, runs = [path.name for path in found], []
    for path, workdir in found.items():
        record, name = workdir.read_record(), path.name if names.count(path.name) == 1 else str(workdir.path)
        benchmarks = read_benchmarks(path / EVALUATION)
        runs.append(Run(name, workdir, record["config"], record["inputs"], workdir.read_metrics(), benchmarks))
    return runs


def group_by_seed(runs: Sequence[Run]) -> list[Arm]:
    """An arm is labelled by its method, and by whatever tells it from the method's other arms."""
    grouped: dict[str, list[Run]] = {}
    for run in runs:
        grouped.setdefault(json.dumps(_experiment(run), sort_keys=True), []).append(run)
    arms = []
    for members in grouped.values():
        own, method = _experiment(members[0]), members[0].config["method_name"]
        rivals = [_experiment(other[0]) for other in grouped.values() if other[0].config["method_name"] == method]
        telling = [f"{key}={str(own[key])[-40:]}" for key in own if any(rival.get(key) != own[key] for rival in rivals)]
        arms.append(Arm(" ".join([method, *telling]), members))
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
    """The held-out split follows the seed, so its fingerprint is left out."""
    defining = {key: x for key, x in run.config.items() if key != "seed" and not key.startswith(FREE_TO_CHANGE)}
    budgets = {key: run.config[key] for key in ("steps", "max_sampled_tokens", "max_hours", "data.eval")}
    return {**defining, **budgets, "model.path": run.inputs["model.path"], "data.train": run.config["data.train"]}
