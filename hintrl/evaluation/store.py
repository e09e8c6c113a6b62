"""An evaluation's folder. docs/evaluation.md describes the format."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hintrl.errors import HintRLError
from hintrl.messages import Episode
from hintrl.records import Outcome, Problem, Response, Rollout, Verdict
from hintrl.support import storage

FORMAT = 1
# Settings that a stored plan may lack, with the values that it was sampled with.
LATER_SAMPLING = {"data.chats": False, "task.tools": "", "task.environment": ""}
Generation = dict[str, Any]


class Store:
    """`plan` says what the generations were sampled and graded with. `done` holds them, by task and problem."""

    def __init__(self, folder: storage.Name) -> None:
        self.folder = storage.locate(folder)
        self.plan_file, self.results_file = self.folder / "evaluation.json", self.folder / "results.json"
        self.generations_file = self.folder / "generations.jsonl"
        self.plan: dict[str, Any] = {"format": FORMAT, "tasks": {}}
        self.done: dict[tuple[str, str], list[Generation]] = {}
        if self.plan_file.exists():
            self.plan = _with_step(storage.read_versioned(self.plan_file, FORMAT))
            for row in storage.read_journal(self.generations_file, "task"):
                self.done.setdefault((row["task"], row["id"]), []).append(row)
        elif found := [path for path in (self.results_file, self.generations_file) if path.exists()]:
            raise HintRLError(f"{self.folder} is not a hintrl evaluation, and one would overwrite its {found[0].name}.")
        repeats = {name: task["sampling"]["repeats"] for name, task in self.plan["tasks"].items()}
        self.done = {key: rows for key, rows in self.done.items() if len(rows) == repeats[key[0]]}  # whole ones only

    @property
    def kept_settings(self) -> dict[str, Any]:
        """Config keys that stay as the evaluation began with them, whatever their defaults are now."""
        if not self.done:
            return {}
        return {"data.chats": self.plan["settings"].get("data.chats", LATER_SAMPLING["data.chats"])}

    def plan_task(self, name: str, sampling: Mapping[str, Any], **description: Any) -> None:
        """Refuses to mix generations that were sampled in different ways."""
        sampling = json.loads(json.dumps(sampling))
        stored = {**LATER_SAMPLING, **self.plan["tasks"].get(name, {}).get("sampling", {})}
        changed = [f"{key}: was {was!r}, now {sampling[key]!r}" for key, was in stored.items() if sampling[key] != was]
        if changed and any(task == name for task, _ in self.done):
            raise HintRLError(
                f"{self.folder} holds generations of {name} with other settings:\n  " + "\n  ".join(changed) + "\n"
                "Use a new --out."
            )
        self.plan["tasks"][name] = {**self.plan["tasks"].get(name, {}), "sampling": sampling, **description}

    def save(self) -> storage.Journal:
        """Writes the plan and all generations. New ones go to the journal that is returned."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.plan_file.exists():
            self._write_plan()
        journal = storage.Journal(self.generations_file, (row for rows in self.done.values() for row in rows))
        self._write_plan()  # last, since it says how the generations were graded
        return journal

    def _write_plan(self) -> None:
        storage.write_whole(self.plan_file, json.dumps(self.plan, indent=2) + "\n")


def _with_step(plan: dict[str, Any]) -> dict[str, Any]:
    """A plan without `step` has its checkpoint's step only inside the model's fingerprint."""
    found = (re.match(r"step (\d+) of run", task["sampling"]["model"]) for task in plan["tasks"].values())
    return {"step": next((int(match[1]) for match in found if match), None), **plan}


def generations(task: str, problem: Problem, rollouts: Sequence[Rollout]) -> list[Generation]:
    rows = []
    for number, rollout in enumerate(rollouts):
        row = {
            "task": task,
            "id": problem.id,
            "sample": number,
            "question": problem.question,
            "completion": rollout.text,
            "completion_ids": list(rollout.tokens),
            "cut_off": rollout.outcome is Outcome.CUT_OFF,
        }
        if rollout.episode:
            row["episode"] = rollout.episode.as_dict()
        rows.append(with_verdict(row, problem, rollout.verdict))
    return rows


def with_verdict(row: Generation, problem: Problem, verdict: Verdict) -> Generation:
    return {
        **row,
        "answer": problem.answer,
        "correct": verdict.correct,
        "outcome": str(verdict.outcome),
        "extracted": verdict.extracted,
        "detail": verdict.detail,
    }


def response_of(row: Generation) -> Response:
    """What a grader was given, but for any environment."""
    if "episode" not in row:
        return Response(row["completion"], row["cut_off"], row["completion_ids"])
    episode = Episode.from_dict(row["episode"])
    return Response(episode.last_words, row["cut_off"], row["completion_ids"], episode)
