"""An experiment's training data: without the benchmarks' problems, selected by a probe, and with a teacher's hints."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ml_collections import ConfigDict

from hintrl.commands.design import Design
from hintrl.commands.hints import KINDS, write_hints
from hintrl.commands.probe import probe
from hintrl.config import flatten, with_overrides
from hintrl.data import audit, writer
from hintrl.data.benchmarks import read_named
from hintrl.data.generated import is_generated
from hintrl.errors import HintRLError, Outdated
from hintrl.keys import DEFAULTS, with_role
from hintrl.records import Problem
from hintrl.rollouts.tasks import reading_of
from hintrl.support import storage
from hintrl.support.logs import log
from hintrl.support.options import Role
from hintrl.workdir import locks
from hintrl.workdir.identity import Identity, differences, identity_of
from hintrl.workdir.split import ProblemKeys

FORMAT = 1
WAIT_SECONDS = 5
_FOR_PROBE = ("model.path", "rollout.group_size", "rollout.temperature", "rollout.max_new_tokens", "reward.function")
_FOR_HINTS = ("teacher.", "reward.", "judge.", "leaks.", "mesh.", "data.answer_", "prompt.instruction", "prompt.code_")


def has_rows(config: ConfigDict) -> bool:
    """Whether the training data is one set of rows, and no generator or mix."""
    return bool(config.data.train) and not (config.mix or is_generated(config.data.train))


def check_preparation(design: Design, problems: Sequence[Problem]) -> None:
    """Refuses steps that cannot be taken. `problems` are those of the data, or none if it could not be read."""
    config = design.shared
    if (design.select or design.write) and not has_rows(config):
        raise HintRLError("select and write need data.train to be a set of rows, and not a generator or a mix.")
    lacking = [kind for kind in design.write if not all(map(KINDS[kind], problems))]
    if lacking and not (config.teacher.url or config.teacher.model):
        raise HintRLError(
            f"The experiment has a teacher write what the rows lack ({lacking[0]}). Name one with "
            "--config.teacher.url=URL, or with --config.teacher.model=MODEL."
        )


def prepare(design: Design, folder: storage.Path, benchmarked: Sequence[Problem]) -> dict[str, Any]:
    """The keys by which a run reads the prepared data. Of several shares, one prepares it and the others wait."""
    if not has_rows(design.shared):
        return {}
    folder.mkdir(parents=True, exist_ok=True)
    log.info("Preparing the data in %s.", folder)
    while True:
        try:
            with locks.lock_of(folder) as check_lock:
                return _reading(_Preparation(design, folder, check_lock).run(benchmarked))
        except locks.InUse:
            time.sleep(WAIT_SECONDS)


class _Preparation:
    """Each step makes a file from the one before. Its identity is stored when it is done, and then it is skipped."""

    def __init__(self, design: Design, folder: storage.Path, check_lock: Callable[[], None]) -> None:
        self._design = design
        self._config = design.shared
        self._folder = folder
        self._check_lock = check_lock
        self._record = folder / "prepared.json"
        self._done = storage.read_versioned(self._record, FORMAT)["steps"] if self._record.exists() else {}

    def run(self, benchmarked: Sequence[Problem]) -> storage.Path:
        config = self._config
        keys = flatten(config)
        problems = read_named(config.data.train, config.data.root, **reading_of(config)).problems
        rows = writer.as_file(self._folder / "rows.jsonl", [problem.columns for problem in problems])
        key_of = ProblemKeys(keys)
        tested = key_of.of_all(benchmarked)
        file = self._step(
            "rows",
            {"the rows of data.train": hashlib.sha256(rows).hexdigest()[:16]},
            lambda out: _write_apart(out, problems, lambda problem: key_of(problem) in tested),
        )
        if self._design.select:
            settings = {**with_role(keys, Role.SAMPLING), **{key: keys[key] for key in _FOR_PROBE}}
            identity = identity_of(settings, {"from": file.name, "select": self._design.select})
            file = self._step("selected", identity, partial(self._select, file))
        for kind in self._design.write:
            if not all(map(KINDS[kind], self._problems_in(file))):
                identity = identity_of({**with_role(keys, Role.HINTS), "teacher.model": config.teacher.model})
                file = self._step(kind, {**identity, "from": file.name}, partial(self._write, kind, file))

        shared = [problem.id for problem in self._problems_in(file) if key_of(problem) in tested]
        if shared:
            raise Outdated(
                f"{file} was prepared for other benchmarks, and holds {len(shared)} of these ones' problems.",
                "Use a new --out.",
            )
        return file

    def _step(self, name: str, identity: Identity, make: Callable[[storage.Path], None]) -> storage.Path:
        out = self._folder / f"{name}.jsonl"
        changed = differences(self._done.get(name, {}), identity)
        if changed:
            raise Outdated(f"{out} was prepared from other data or with other settings:", "Use a new --out.", changed)
        if name not in self._done or not out.exists():
            make(out)
            self._check_lock()
            self._done[name] = identity
            storage.write_whole(self._record, json.dumps({"format": FORMAT, "steps": self._done}, indent=2) + "\n")
        return out

    def _select(self, source: storage.Path, out: storage.Path) -> None:
        out.unlink(missing_ok=True)  # of a probe that was killed before it was recorded
        untaught = {key: x for key, x in DEFAULTS.items() if key.startswith("teacher.")}
        bounds: Mapping[str, Any] = self._design.select
        found = probe(self._config, {**untaught, **_reading(source)}, out=out, **bounds)
        log.info("The probe selected %d of %d problems.", found.selected, found.problems)
        if not found.selected:
            raise HintRLError(f"No problem's pass rate lies within the experiment's select, {dict(bounds)}.")

    def _write(self, kind: str, source: storage.Path, out: storage.Path) -> None:
        config = self._config
        keys = {key: x for key, x in flatten(config).items() if key.startswith(_FOR_HINTS) and x != DEFAULTS[key]}
        teacher = config.teacher.url or config.teacher.model
        served = config.teacher.model if config.teacher.url else ""
        written = write_hints(source, out, teacher, served, kind, columns=config.data.columns, overrides=keys)
        log.info("%s", written)
        if written.unreached:
            raise HintRLError(
                f"The teacher failed on {written.unreached} problem(s). The same command tries them again."
            )
        if not (written.written or written.kept):
            raise HintRLError(f"The teacher wrote nothing usable of the kind {kind}. Name another.")

    def _problems_in(self, file: storage.Path) -> list[Problem]:
        return read_named(str(file), **reading_of(with_overrides(self._config, _reading(file)))).problems


def _write_apart(out: storage.Path, problems: Sequence[Problem], is_tested: Callable[[Problem], bool]) -> None:
    """Writes the rows that no benchmark has."""
    kept, _ = audit.without_faults(problems, lambda p: "a benchmark has it too" if is_tested(p) else "", "data.train")
    storage.write_whole(out, writer.as_file(out, [writer.with_columns(problem.columns, {}) for problem in kept]))


def _reading(file: storage.Path) -> dict[str, Any]:
    return {"data.train": str(file), "data.encoding": ""}
