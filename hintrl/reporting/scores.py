"""Stored benchmark scores as a report shows them: each with its step, and with what it may be compared by."""

import re
from typing import Any, NamedTuple

from hintrl.evaluation.store import FORMAT, LATER_SAMPLING, current_grading
from hintrl.run.identity import CODE, EVALUATED_ROWS, Identity, scoring_of
from hintrl.support import storage
from hintrl.support.logs import log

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
    """By task. Without a `run_id` the folder is the untrained model's, which is every run's step 0."""
    file = folder / "results.json"
    results = storage.read_versioned(file, FORMAT) if file.exists() else {"tasks": {}}
    found = {}
    for name, task in results["tasks"].items():
        model = task.get("sampling", {}).get("model", "")
        checkpoint = re.fullmatch(r"step (\d+) of run (\w+)", model)
        is_foreign = run_id and checkpoint and checkpoint[2] != run_id
        fault = "it is that of another run's checkpoint" if is_foreign else _fault_of(task)
        if fault:
            log.warning("%s has no score for %s: %s.", file, name, fault)
            continue
        step = int(checkpoint[1]) if checkpoint else results.get("model", "")
        found[name] = StoredScore(task["by_problem"], step if run_id else 0, _scoring_of(task), model)
    return found


def _fault_of(task: dict[str, Any]) -> str:
    if task["shares"].get("checker_error") == 1:
        return "the checker failed"
    if any("tokens or more, with room for" in reason for reason in task.get("set_aside", ())):
        return "an earlier release left out its long prompts. Run the evaluation again, which samples only those"
    return ""


def _scoring_of(task: dict[str, Any]) -> Identity:
    grading = current_grading(task.get("grading", {}))
    identity = {_CONFIG_KEYS.get(key, key): x for key, x in {**LATER_SAMPLING, **task.get("sampling", {})}.items()}
    identity |= {key if key.startswith(CODE) else f"reward.{key}": x for key, x in grading.items()}
    identity["data.eval"] = f"{len(task['by_problem'])} of {grading.get('answers')}"
    if "rows" in task:
        identity[EVALUATED_ROWS] = task["rows"]
    return scoring_of(identity)
