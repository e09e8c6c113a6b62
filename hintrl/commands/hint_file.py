"""The file that `hintrl hints` writes, and the work folder beside it. docs/teachers.md describes both."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hintrl.data import writer
from hintrl.data.order import fingerprint
from hintrl.errors import HintRLError, Outdated
from hintrl.records import Problem
from hintrl.support import storage
from hintrl.support.logs import log
from hintrl.support.outputs import Outputs
from hintrl.workdir import migrations
from hintrl.workdir.identity import Identity, differences

FORMAT = 1


class HintFile:
    """A hint file that is being written. `done` has a row for each problem that the teacher has answered, by id."""

    def __init__(self, out: storage.Name, rows: Sequence[Mapping[str, Any]], problems: Sequence[Problem]) -> None:
        self.path = storage.locate(out)
        work = storage.locate(f"{os.fspath(out)}.work")
        self.done_file = work / "done.jsonl"
        self.replies_file = work / "replies.jsonl"
        self._job_file = work / "job.json"
        self._outputs = Outputs(work / "written.json")
        self._rows = rows
        self._problems = problems
        writer.check_rows(self.path, rows)
        writer.check_target(self.path, may_exist=self._job_file.exists())
        self.done = {row["id"]: row for row in storage.read_journal(self.done_file, "id")}

    def begin(self, kind: str, identity: Identity, readings: Callable[[], list[list[Problem]]]) -> None:
        """Refuses to add to the hints of another teacher. `readings` gives each way in which the data was ever read."""
        job: dict[str, Any] = {
            "format": FORMAT,
            "kind": kind,
            "problems": fingerprint(self._problems),
            "identity": identity,
        }
        stored = storage.read_versioned(self._job_file, FORMAT) if self._job_file.exists() else job
        is_same = stored["kind"] == kind and (
            stored["problems"] == job["problems"]
            or migrations.was_read_otherwise(stored["problems"], readings(), str(self.path))
        )
        if not is_same:
            raise Outdated(
                f"{self.path} was started as {stored['kind']} for {stored['problems']}.", "Choose another --out."
            )
        changed = differences(stored.get("identity", {}), identity)
        if changed and any(row["columns"] for row in self.done.values()):
            raise Outdated(
                f"{self.path} was written by another teacher, or with other settings:",
                f"Choose another --out. To add only what it lacks, give {self.path} as the source.",
                changed,
            )
        if changed:
            self.done = {}
            self.replies_file.unlink(missing_ok=True)
            self.done_file.unlink(missing_ok=True)
        self._job_file.parent.mkdir(exist_ok=True)
        storage.write_whole(self._job_file, json.dumps(job))
        migrations.claim_hint_file(self._outputs, self.path, lambda hinted: self._content(self.done if hinted else {}))

    def check_unedited(self) -> None:
        if not self._outputs.may_replace(self.path):
            raise HintRLError(
                f"{self.path} was edited since hintrl wrote it, and adding to it would erase that. Give it as the "
                "source, with a new --out, to add what it lacks. Or move it away, and it is written afresh."
            )

    def write(self) -> None:
        content = self._content(self.done)
        if not self._outputs.may_replace(self.path) and self._outputs.has_written(self.path, content):
            log.info("%s was edited, and there is nothing to add, so it is left as it is.", self.path)
            return
        self.check_unedited()
        self._outputs.write({self.path: content})

    def _content(self, done: Mapping[str, Mapping[str, Any]]) -> bytes:
        added = {id(problem.columns): done[problem.id]["columns"] for problem in self._problems if problem.id in done}
        return writer.as_file(self.path, [writer.with_columns(row, added.get(id(row), {})) for row in self._rows])
