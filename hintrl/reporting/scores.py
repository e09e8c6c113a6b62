"""Stored benchmark scores as a report shows them: each with its step, and with what it may be compared by."""

from typing import Any, NamedTuple

from hintrl.evaluation.store import FORMAT
from hintrl.support import storage
from hintrl.support.logs import log
from hintrl.workdir import migrations
from hintrl.workdir.identity import CODE, EVALUATED_ROWS, Identity, checkpoint_in, scoring_of

_CONFIG_KEYS = {
    **{name: f"eval.{name}" for name in ("repeats", "temperature", "max_new_tokens")},
    **{name: f"rollout.{name}" for name in ("top_p", "top_k")},
}


class StoredScore(NamedTuple):
    """One model's result on one task."""

    by_problem: dict[str, float]
    step: int | str  # or the model's name, if it is no checkpoint
    scoring: Identity
    model: str  # its fingerprint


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
        found[name] = StoredScore(task["by_problem"], step if run_id else 0, _scoring_of(task), model)
    return found


def _scoring_of(task: dict[str, Any]) -> Identity:
    grading = task["grading"]
    identity = {_CONFIG_KEYS.get(key, key): x for key, x in task["sampling"].items()}
    identity |= {key if key.startswith(CODE) else f"reward.{key}": x for key, x in grading.items()}
    identity["data.eval"] = f"{len(task['by_problem'])} of {grading.get('answers')}"
    if "rows" in task:
        identity[EVALUATED_ROWS] = task["rows"]
    return scoring_of(identity)
