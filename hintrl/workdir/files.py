"""The files of a run. docs/workdir.md describes the format."""

import json
import platform
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import metadata
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from hintrl.errors import HintRLError, first_line
from hintrl.parallel.hosts import everywhere
from hintrl.support import storage
from hintrl.support.credentials import hidden_in_config
from hintrl.support.logs import log
from hintrl.version import __version__
from hintrl.workdir import checkpoints, locks, migrations
from hintrl.workdir.metrics import Metrics, totals_after

FORMAT_VERSION = 1
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "math-verify")


def versions() -> dict[str, str]:
    return {
        "hintrl": __version__,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in _LIBRARIES},
    }


class Workdir:
    def __init__(self, path: storage.Name) -> None:
        self.path = storage.locate(path)
        self.record_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.split_file = self.path / "split.jsonl"
        self.model = self.path / "model"
        self.frozen = self.path / "frozen"
        self.checkpoints = self.path / "checkpoints"
        self.transcripts = self.path / "transcripts"
        self.replies = self.path / "teacher"
        self.verdicts = self.path / "judge"

    @property
    def holds_run(self) -> bool:
        return self.record_file.exists() and b'"hintrl_workdir_format"' in self.record_file.read_bytes()

    @contextmanager
    def locked(self) -> Iterator[Callable[[], None]]:
        """Creates the folder, keeps other runs out, and checks that every host can see it.

        It gives a function that raises if another run has taken over.
        """
        taken = [self.record_file, self.metrics_file, self.split_file, self.model, self.frozen, self.checkpoints]
        taken += [self.transcripts, self.replies]
        with ExitStack() as stack:
            try:
                found = [] if self.holds_run else [path.name for path in taken if path.exists()]
                if found:
                    raise HintRLError(f"{self.path} is not a hintrl workdir, and a run would overwrite its {found[0]}.")
                self.path.mkdir(parents=True, exist_ok=True)
                check_lock = stack.enter_context(locks.lock_of(self.path))
            except HintRLError:
                raise
            except Exception as error:  # an object store's client has errors of its own
                raise HintRLError(f"Cannot write to the workdir {self.path} ({first_line(error)}).") from error
            if jax.process_count() > 1:
                self._check_shared()
            yield check_lock

    def read_record(self) -> dict[str, Any]:
        if not self.holds_run:
            raise HintRLError(f"{self.path} is not a hintrl workdir: it has no config.json of a run.")
        record = storage.read_json(self.record_file)
        found = record["hintrl_workdir_format"]
        if found > FORMAT_VERSION:
            raise HintRLError(
                f"{self.path} has format {found}, and this hintrl reads up to {FORMAT_VERSION}. Upgrade it."
            )
        record = migrations.current_record(record)
        return {**record, "config": hidden_in_config(record["config"])}

    def write_record(self, config: Mapping[str, Any], inputs: Mapping[str, str], **more: Any) -> str:
        """Writes `config.json`, and returns the run's id."""
        new: dict[str, Any] = {"run_id": uuid.uuid4().hex[:12], "defaults": migrations.DEFAULTS_VERSION}
        first = self.read_record() if self.holds_run else new
        kept = {name: first[name] for name in new}
        record = {**kept, "versions": versions(), "inputs": inputs, **more, "config": config}
        storage.write_whole(
            self.record_file, json.dumps({"hintrl_workdir_format": FORMAT_VERSION, **record}, indent=2) + "\n"
        )
        return kept["run_id"]

    def read_metrics(self) -> list[dict[str, Any]]:
        return storage.read_journal(self.metrics_file, "step")

    def totals(self, rows: Sequence[Metrics]) -> Metrics:
        """The run's totals: those of the last checkpoint, plus any later `rows`.

        It warns if rows before the checkpoint are missing.
        """
        step = checkpoints.last_step(self.checkpoints)
        saved = checkpoints.read_progress(self.checkpoints, step) if step else checkpoints.Progress()
        missing = sorted(set(range(1, step + 1)) - {row["step"] for row in rows})
        if missing:
            source = "Totals come" if saved.totals else "Other totals lack them, but the sampled tokens come"
            log.warning(
                "%s lacks %d of its steps, from step %d on, so curves have a gap. %s from the checkpoint.",
                self.metrics_file,
                len(missing),
                missing[0],
                source,
            )
        earlier = saved.totals or totals_after({}, [row for row in rows if step and row["step"] <= step])
        later = [row for row in rows if not step or row["step"] > step]
        return totals_after({**earlier, "tokens/sampled": saved.tokens_sampled}, later)

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Drops the transcripts after `step`, which the run is about to write again. Returns the metrics up to it."""
        _delete_steps_after(self.transcripts, step)
        rows = self.read_metrics()
        stored = self.metrics_file.read_bytes() if self.metrics_file.exists() else b""
        if len(rows) < stored.count(b"\n"):  # the file is about to be written without its damaged lines
            storage.write_whole(self.path / f"metrics.damaged-{step}.jsonl", stored)
        return [row for row in rows if row["step"] <= step]

    def forget_replies(self, after_step: int) -> None:
        """Drops a teacher's replies for later steps, which are then asked for again."""
        _delete_steps_after(self.replies, after_step)

    def _check_shared(self) -> None:
        mark = self.path / f".seen-{uuid.uuid4().hex}"
        mark.write_text("")
        blind = _hosts_without(mark)
        mark.unlink()
        if blind:
            raise HintRLError(
                f"The hosts do not share the workdir {self.path}: process {blind[0]} cannot see it. Each saves its own "
                "shards, so use a gs:// path or a shared disk."
            )


def _delete_steps_after(folder: storage.Path, step: int) -> None:
    for path in storage.children(folder):
        if path.stem.isdigit() and int(path.stem) > step:
            path.unlink()


@everywhere
def _hosts_without(path: storage.Path) -> list[int]:
    return np.flatnonzero(multihost_utils.process_allgather(np.int32(path.exists())) == 0).tolist()
