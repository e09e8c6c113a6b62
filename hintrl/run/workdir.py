"""The files of a run. docs/workdir.md describes the format."""

import json
import os
import platform
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

from hintrl.errors import HintRLError, first_line
from hintrl.version import __version__

FORMAT_VERSION = 1
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "math-verify")


def versions() -> dict[str, str]:
    return {
        "hintrl": __version__,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in _LIBRARIES},
    }


def write_whole(path: Path, text: str) -> None:
    """A reader, or a restart after a crash, finds the old text or the new, never a part."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.record_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.model = self.path / "model"
        self.checkpoints = self.path / "checkpoints"
        self.transcripts = self.path / "transcripts"
        self.replies = self.path / "teacher"

    @property
    def holds_run(self) -> bool:
        return self.record_file.is_file() and b'"hintrl_workdir_format"' in self.record_file.read_bytes()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and keeps other runs out. The lock ends with the process, however that ends."""
        taken = (self.record_file, self.metrics_file, self.model, self.checkpoints, self.transcripts)
        if not self.holds_run and (found := [path.name for path in taken if path.exists()]):
            raise HintRLError(f"{self.path} is not a hintrl workdir, and a run would overwrite its {found[0]}.")
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise HintRLError(f"Another run is using {self.path}. Stop it, or choose another --workdir.") from error
        except OSError as error:
            raise HintRLError(f"Cannot write to the workdir {self.path} ({first_line(error)}).") from error
        try:
            yield
        finally:
            lock.release()

    def read_record(self) -> dict[str, Any]:
        if not self.holds_run:
            raise HintRLError(f"{self.path} is not a hintrl workdir: it has no config.json of a run.")
        try:
            record = json.loads(self.record_file.read_bytes())
        except ValueError as error:
            raise HintRLError(f"{self.record_file} is damaged ({first_line(error)}).") from error
        if (found := record["hintrl_workdir_format"]) > FORMAT_VERSION:
            raise HintRLError(
                f"{self.path} has format {found}, and this hintrl reads up to {FORMAT_VERSION}. Upgrade it."
            )
        return record

    def write_record(self, config: Mapping[str, Any], inputs: Mapping[str, str]) -> None:
        record = {
            "hintrl_workdir_format": FORMAT_VERSION,
            "run_id": self.read_record()["run_id"] if self.holds_run else uuid.uuid4().hex[:12],
            "versions": versions(),
            "inputs": inputs,
            "config": config,
        }
        write_whole(self.record_file, json.dumps(record, indent=2) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Whole lines only: the last may be half written."""
        lines = self.metrics_file.read_bytes().split(b"\n")[:-1] if self.metrics_file.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise HintRLError(f"{self.metrics_file} is damaged ({first_line(error)}).") from error

    def add_metrics(self, row: Mapping[str, Any]) -> None:
        with self.metrics_file.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")

    def rewind(self, step: int) -> None:
        """Drops what was written after `step`, which the run is about to write again."""
        write_whole(
            self.metrics_file, "".join(json.dumps(row) + "\n" for row in self.read_metrics() if row["step"] <= step)
        )
        for path in self.transcripts.glob("[0-9]*.*"):
            if path.stem.isdigit() and int(path.stem) > step:
                path.unlink()
