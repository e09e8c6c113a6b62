"""Which problems a run holds out, and which it has trained on. A run that starts from another takes both over."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from hintrl.data.audit import problem_key
from hintrl.errors import HintRLError
from hintrl.records import Problem
from hintrl.support import storage
from hintrl.workdir.files import Workdir
from hintrl.workdir.identity import JUDGES, columns_as_text, columns_read

FORMAT = 1
EXPORTED_FILE = "hintrl_split.json"


class ProblemKeys:
    """Gives a problem a short key that its copies share. An environment's rows differ in the columns it reads."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        sources = {"", *(key.split(".")[1] for key in config if key.startswith("mix."))}
        self._columns = {
            source: columns_read(config, source, JUDGES)
            for source in sources
            if config.get(f"mix.{source}.task.environment", config["task.environment"])
        }

    def __call__(self, problem: Problem) -> str:
        """A problem's key. It is empty for one that its environment makes up, which is never the same as another."""
        text = problem_key(problem)
        if problem.source in self._columns and problem.columns:
            text += columns_as_text(problem, self._columns[problem.source])
        return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest() if text else ""

    def of_all(self, problems: Iterable[Problem]) -> frozenset[str]:
        """The keys of those problems that have one."""
        return frozenset(map(self, problems)) - {""}


@dataclass(frozen=True)
class Split:
    """Problems are known by their `ProblemKeys`."""

    seed: int = 0  # of the order in which problems are held out
    held_out: Mapping[str, frozenset[str]] = field(default_factory=dict)  # by source
    reserved: frozenset[str] = frozenset()  # held out by the runs that this one started from
    benchmarked: frozenset[str] = frozenset()  # in the tasks of its sweep or experiment, and so never trained on
    trained: frozenset[str] = frozenset()  # by this run and by those
    is_complete: bool = True  # False if one of them has no record of what it trained on
    by_first_question: bool = False  # chats that begin alike are held out together

    def inherited(self, benchmarked: frozenset[str]) -> Self:
        """What a run that starts from here begins with. It has benchmarks of its own."""
        reserved = self.reserved.union(*self.held_out.values())
        return replace(self, held_out={}, reserved=reserved, benchmarked=benchmarked)

    def as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "seed": self.seed,
            "held_out": {source: sorted(keys) for source, keys in self.held_out.items()},
            "reserved": sorted(self.reserved),
            "benchmarked": sorted(self.benchmarked),
            "trained": sorted(self.trained),
            "is_complete": self.is_complete,
            "by_first_question": self.by_first_question,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], file: object) -> Self:
        if stored.get("format") != FORMAT:
            raise HintRLError(f"{file} is damaged, or was written by a newer hintrl.")
        return cls(
            seed=stored["seed"],
            held_out={source: frozenset(keys) for source, keys in stored["held_out"].items()},
            reserved=frozenset(stored["reserved"]),
            benchmarked=frozenset(stored.get("benchmarked", ())),
            trained=frozenset(stored["trained"]),
            is_complete=stored["is_complete"],
            by_first_question=stored.get("by_first_question", False),
        )


def split_at(workdir: Workdir, step: int) -> Split:
    """The split of a run once it had taken so many steps."""
    rows = _rows_until(workdir, step)
    if not rows:
        record = workdir.read_record()
        return Split(record["split_seed"], is_complete=not step, by_first_question=record["split_by_first_question"])
    start = Split.from_json(rows[0], workdir.split_file)
    return replace(start, trained=start.trained.union(*(row["trained"] for row in rows[1:])))


def exported_split(folder: storage.Name) -> Split | None:
    file = storage.locate(folder) / EXPORTED_FILE
    return Split.from_json(storage.read_json(file), file) if file.exists() else None


def write_exported_split(folder: storage.Name, split: Split) -> None:
    (storage.locate(folder) / EXPORTED_FILE).write_text(json.dumps(split.as_json()))


class SplitJournal:
    """`split.jsonl`: the split that a run began with, and then a line for each step with what it trained on."""

    def __init__(self, workdir: Workdir, split: Split, step: int, key_of: ProblemKeys) -> None:
        rows = _rows_until(workdir, step) if step else []
        self._journal = storage.Journal(workdir.split_file, rows or [{"step": 0, **split.as_json()}])
        self._key_of = key_of

    def add(self, step: int, trained: Iterable[Problem]) -> None:
        self._journal.add({"step": step, "trained": sorted(self._key_of.of_all(trained))})

    def flush(self) -> None:
        self._journal.flush()


def _rows_until(workdir: Workdir, step: int) -> list[dict[str, Any]]:
    return [row for row in storage.read_journal(workdir.split_file, "step") if row["step"] <= step]
