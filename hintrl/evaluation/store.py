"""An evaluation's folder. docs/evaluation.md describes the format."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from hintrl.errors import HintRLError
from hintrl.messages import Episode
from hintrl.records import Outcome, Problem, Response, Rollout, Verdict
from hintrl.support import storage
from hintrl.support.logs import log
from hintrl.support.outputs import Outputs
from hintrl.text.thoughts import ThoughtFrame
from hintrl.workdir import migrations

FORMAT = 1
Generation = dict[str, Any]


class Store:
    """An evaluation's folder.

    `plan` says what the generations were sampled and graded with. `done` holds them, by task and problem.
    """

    def __init__(self, folder: storage.Name) -> None:
        self.folder = storage.locate(folder)
        self.plan_file, self.results_file = self.folder / "evaluation.json", self.folder / "results.json"
        self.generations_file = self.folder / "generations.jsonl"
        self._retired_file = self.folder / "generations-earlier.jsonl"
        self._retired: list[Generation] = []
        self._outputs = Outputs(self.folder / ".written.json")
        self.plan: dict[str, Any] = {"format": FORMAT, "tasks": {}}
        self.done: dict[tuple[str, str], list[Generation]] = {}
        if self.plan_file.exists():
            self.plan = migrations.current_plan(storage.read_versioned(self.plan_file, FORMAT))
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
        return {"data.chats": self.plan["settings"]["data.chats"]}

    def check_results_unedited(self) -> None:
        migrations.claim_results(self._outputs, self.results_file)
        self._outputs.check([self.results_file])

    def sampled_with(self) -> dict[str, dict[str, Any]]:
        """The model and the settings that each task's stored generations came from."""
        return {task: self.plan["tasks"][task]["sampling"] for task, _ in self.done}

    def plan_task(self, name: str, **description: Any) -> None:
        self.plan["tasks"][name] = {**self.plan["tasks"].get(name, {}), **description}

    def retire(self, task: str) -> None:
        """Has the task sampled again. `save` keeps its generations in a file of their own."""
        keys = [key for key in self.done if key[0] == task]
        self._retired += [row for key in keys for row in self.done.pop(key)]
        if keys:
            log.info("%s is played again. Its earlier episodes are kept in %s.", task, self._retired_file)

    def keep_settings(self, tasks: Iterable[str], settings: Mapping[str, Any]) -> None:
        """Stores the config keys that these tasks were read and graded with."""
        self.plan["settings"] = settings
        for name in tasks:
            self.plan_task(name, settings=settings)

    def settings_of(self, tasks: Collection[str]) -> dict[str, Any]:
        """The config keys that these tasks share. Grading one with another's reward would give a wrong score."""
        stored = [task["settings"] for name, task in self.plan["tasks"].items() if name in tasks]
        if any(settings != stored[0] for settings in stored):
            raise HintRLError(
                f"The tasks of {self.folder} were graded with different settings. Grade each again on its own, "
                "with --tasks."
            )
        return stored[0] if stored else self.plan["settings"]

    def read_results(self) -> dict[str, Any]:
        """The scores of earlier calls, by task."""
        tasks = storage.read_versioned(self.results_file, FORMAT)["tasks"] if self.results_file.exists() else {}
        sampled = self.sampled_with()
        return {name: task for name, task in tasks.items() if name in sampled}

    def write_results(self, results: Mapping[str, Any]) -> None:
        stored = {"format": FORMAT, "model": self.plan["model"], "step": self.plan["step"], **results}
        self._outputs.write({self.results_file: json.dumps(stored, indent=2) + "\n"})

    def save(self) -> storage.Journal:
        """Writes the plan and all generations. New ones go to the journal that is returned."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.plan_file.exists():
            self._write_plan()
        if self._retired:
            storage.Journal(self._retired_file, [*storage.read_journal(self._retired_file), *self._retired])
        journal = storage.Journal(self.generations_file, (row for rows in self.done.values() for row in rows))
        self._write_plan()  # last, since it says how the generations were graded
        return journal

    def _write_plan(self) -> None:
        storage.write_whole(self.plan_file, json.dumps(self.plan, indent=2) + "\n")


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
    kept = {key: value for key, value in row.items() if key not in ("reward", "feedback")}
    return {**kept, "answer": problem.answer, **verdict.as_dict()}


def response_of(row: Generation) -> Response:
    """What a grader was given, but for any environment."""
    episode = Episode.from_dict(row["episode"]) if "episode" in row else None
    text = episode.last_words if episode else row["completion"]
    return Response(text, row["cut_off"], row["completion_ids"], episode, only_thought=row.get("only_thought", False))


def mark_unclosed_thoughts(rows: Iterable[Generation], frame: ThoughtFrame) -> None:
    """Notes the generations that are all thought. Their text alone does not show it, so a later grading could not."""
    for row in rows:
        if frame.never_closed_in(response_of(row).text):
            row["only_thought"] = True
