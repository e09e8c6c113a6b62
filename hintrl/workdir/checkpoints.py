"""Orbax checkpoints: the trained params, the optimiser's state and the run's progress. Each is whole or absent."""

import hashlib
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from hintrl.errors import HintRLError, first_line
from hintrl.keys import CheckpointSettings
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.support import storage
from hintrl.support.logs import log

T = TypeVar("T")
Items = Mapping[str, Any]  # a checkpoint's pytrees of arrays, by name
SUMS_FILE = "checksums.json"
COMMIT_FILE = "commit_success.txt"  # Orbax writes it last
Checksums = list[list[int]]  # for each leaf: of its values, and of those rounded to bfloat16


@dataclass
class Progress:
    """All that a run must remember beside its arrays. Randomness needs nothing: it derives from the step."""

    step: int = 0
    problems_drawn: int = 0
    drawn_ahead_at: int | None = None  # where among them the next step's problems are, if those were drawn already
    drawn_ahead_under: dict[str, Any] | None = None  # the run's state as they read it
    tokens_sampled: int = 0
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_accuracy: float = -1.0
    memory: dict[str, dict[str, Any]] = field(default_factory=dict)  # by problem id
    solved: dict[str, bool] = field(default_factory=dict)  # of each problem sampled: was any rollout ever correct?
    totals: dict[str, float] = field(default_factory=dict)  # of the metrics that are summed
    run_state: dict[str, Any] = field(default_factory=dict)  # what methods and generators share


def saved_steps(folder: storage.Name) -> list[int]:
    found = storage.children(storage.locate(folder))
    return sorted(int(path.name) for path in found if path.name.isdigit() and (path / COMMIT_FILE).exists())


def last_step(folder: storage.Name) -> int:
    """The step of the newest whole checkpoint, or 0 if there is none."""
    return max(saved_steps(folder), default=0)


def read_progress(folder: storage.Path, step: int) -> Progress:
    return _or_name_an_earlier(folder, step, lambda at: Progress(**_read_note(folder / str(at))[0]))


def read_items(folder: storage.Path, step: int, like: Items) -> dict[str, Any]:
    """A checkpoint's arrays.

    `like` gives each array's shape, dtype and sharding. Reading changes nothing in the folder.
    """

    def read(at: int) -> dict[str, Any]:
        sums = _read_note(folder / str(at))[1]
        return {name: _read_arrays(folder / str(at) / name, item, sums.get(name)) for name, item in like.items()}

    return _or_name_an_earlier(folder, step, read)


def read_frozen(path: storage.Path, like: Any) -> Params:
    try:
        sums = storage.read_json(path / SUMS_FILE) if (path / SUMS_FILE).exists() else None
        return _read_arrays(path, like, sums)
    except Exception as error:
        raise HintRLError(f"Cannot read the frozen weights {path} ({_cause_of(error)}).") from error


def _read_note(saved: storage.Path) -> tuple[dict[str, Any], dict[str, Checksums]]:
    note = json.loads((saved / "progress" / "metadata").read_bytes())
    stored_digest = note.pop("digest", None)
    if stored_digest is not None and stored_digest != _digest(note):
        raise ValueError("the checksum of progress is wrong")
    sums = note.pop("checksums", {})
    return note, sums


def _digest(note: Mapping[str, Any]) -> str:
    as_read = json.loads(json.dumps(note))  # keys become text
    return hashlib.sha256(json.dumps(as_read, sort_keys=True).encode()).hexdigest()[:16]


def _or_name_an_earlier(folder: storage.Path, step: int, read: Callable[[int], T]) -> T:
    def is_good(at: int) -> bool:
        try:
            return read(at) is not None
        except Exception:
            return False

    try:
        return read(step)
    except jax.errors.JaxRuntimeError:  # the device's fault, not the files'
        raise
    except Exception as error:
        cause = _cause_of(error)
    good = next((at for at in reversed(saved_steps(folder)) if at < step and is_good(at)), None)
    way_on = f"The last good step is {good}: open it as DIR@{good}, or move the later ones away to resume."
    raise HintRLError(
        f"The checkpoint {folder / str(step)} is damaged ({cause}). {way_on if good else 'No earlier one is good.'}"
    )


def _read_arrays(path: storage.Path, like: Any, sums: Checksums | None) -> Any:
    """The arrays, checked against `sums` if any are stored. Those that this process holds whole need no other host."""
    alone = all(leaf.sharding.is_fully_addressable for leaf in jax.tree.leaves(like))
    me = jax.process_index()
    options = (
        ocp.options.MultiprocessingOptions(me, {me}, f"read{me}") if alone else ocp.options.MultiprocessingOptions()
    )
    with _quietly(), ocp.StandardCheckpointer(multiprocessing_options=options) as reader:
        arrays = reader.restore(storage.absolute(path), like)
    if sums is not None and not _matches(arrays, sums):
        raise ValueError(f"the checksum of {path.name} is wrong")
    return arrays


@everywhere
def write_frozen(path: storage.Path, params: Params) -> None:
    """The weights that LoRA leaves alone are stored once."""
    with ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler(), temporary_path_class=_commit_style(path)) as writer:
        writer.save(storage.absolute(path), params, force=True)
    sums = _checksums_of(params)
    if jax.process_index() == 0:
        storage.write_whole(path / SUMS_FILE, json.dumps(sums))


def _commit_style(path: storage.Path) -> Any:
    """Orbax's way of committing a checkpoint there.

    Where nothing can be renamed, a checkpoint is written in place and is whole once its commit file is there.
    """
    return ocp.path.atomicity.CommitFileTemporaryPath if storage.is_object_store(path) else None


class _Retention(ocp.checkpoint_managers.PreservationPolicy):
    def __init__(self, settings: CheckpointSettings) -> None:
        self.settings = settings
        self.best_step: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        period = self.settings.keep_every_steps
        kept = {*sorted(steps)[-self.settings.keep_last :], self.best_step}
        return [step in kept or bool(period and step % period == 0) for step in steps]


_open: dict[storage.Path, tuple[Any, _Retention]] = {}  # each host's manager


@everywhere
def _start_saving(folder: storage.Path, settings: CheckpointSettings, arrays: Items, progress: Progress) -> None:
    if folder not in _open:
        retention = _Retention(settings)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=retention, temporary_path_class=_commit_style(folder)
        )
        _open[folder] = ocp.CheckpointManager(storage.absolute(folder), options=options), retention
    manager, retention = _open[folder]
    retention.best_step = progress.best_step
    items = {name: ocp.args.StandardSave(tree) for name, tree in arrays.items()}
    note = {**asdict(progress), "checksums": {name: _checksums_of(tree) for name, tree in arrays.items()}}
    note["digest"] = _digest(note)
    manager.save(progress.step, args=ocp.args.Composite(**items, progress=ocp.args.JsonSave(note)), force=True)


@everywhere
def _finish_saving(folder: storage.Path, close: bool) -> None:
    if folder in _open:
        manager, _ = _open.pop(folder) if close else _open[folder]
        manager.wait_until_finished()
        if close:
            manager.close()


class CheckpointWriter:
    """Saves in the background. Old checkpoints go only once the new one is whole."""

    def __init__(self, folder: storage.Path, settings: CheckpointSettings) -> None:
        self._folder = folder
        self._settings = settings
        self._exits = ExitStack()
        self.last_step = last_step(folder)
        clear_killed_save(folder, self.last_step)

    def __enter__(self) -> Self:
        self._exits.enter_context(_quietly())
        return self

    def __exit__(self, *_: object) -> None:
        with self._exits:
            self.wait(close=True)

    def save(self, arrays: Items, progress: Progress) -> None:
        if progress.step != self.last_step:
            self.wait()
            with self._saving():
                _start_saving(self._folder, self._settings, arrays, progress)
            self.last_step = progress.step

    def wait(self, close: bool = False) -> None:
        with self._saving():
            _finish_saving(self._folder, close)

    def describe_last(self) -> str:
        steps = saved_steps(self._folder)
        if not steps:
            return "No checkpoint was saved yet."
        return f"The last whole checkpoint is {self._folder / str(steps[-1])}."

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise HintRLError(f"Saving a checkpoint failed ({_cause_of(error)}). {self.describe_last()}") from error


def clear_killed_save(folder: storage.Path, last_whole: int) -> None:
    """Clears what a killed save left. Several checkpoints without a commit file are a partial copy, and are refused."""
    found = [path for path in storage.children(folder) if path.is_dir()]
    later = sorted((path for path in found if path.name.isdigit() and int(path.name) > last_whole), key=_step)
    if len(later) > 1:
        way_back = f"resume from step {last_whole}" if last_whole else "start again"
        raise HintRLError(
            f"The checkpoints {', '.join(path.name for path in later)} in {folder} lack {COMMIT_FILE}, as after a "
            f"partial copy. Nothing was changed. Copy them again. If you know that one is whole, create an empty "
            f"{COMMIT_FILE} in it, and its checksums will be checked. Or move them away, to {way_back}."
        )
    for path in found:
        if "orbax-checkpoint-tmp" in path.name:
            path.rmtree()
    for path in later:
        if storage.is_object_store(folder):  # there a save is written in place, and nothing can be renamed
            log.info("%s is what a killed save left, and is deleted.", path)
            path.rmtree()
        else:
            _set_aside(path)


def _set_aside(path: storage.Path) -> None:
    """Keeps a checkpoint that lacks its commit file, with its metrics.

    On a disk, one that has its name may be whole.
    """
    workdir = path.parent.parent
    kept = workdir / f"unfinished-{len(list(workdir.glob('unfinished-*'))) + 1}"
    kept.mkdir()
    if (workdir / "metrics.jsonl").exists():
        storage.write_whole(kept / "metrics.jsonl", (workdir / "metrics.jsonl").read_bytes())
    path.rename(kept / path.name)
    log.warning("The checkpoint %s lacks %s, so it is not used. It was moved to %s.", path.name, COMMIT_FILE, kept)


def _step(path: storage.Path) -> int:
    return int(path.name)


def _checksums_of(tree: Any) -> Checksums:
    """Checksums that are taken on the devices and do not depend on the mesh. Orbax keeps none of its own."""
    return [[int(x) for x in pair] for pair in jax.device_get(_sums(jax.tree.leaves(tree)))]


def _matches(tree: Any, stored: Checksums) -> bool:
    """Whether the tree has those checksums. It may have been read as bfloat16."""
    kinds = [int(leaf.dtype == jnp.bfloat16) for leaf in jax.tree.leaves(tree)]
    return all(
        ours[kind] == theirs[kind] for kind, ours, theirs in zip(kinds, _checksums_of(tree), stored, strict=True)
    )


@jax.jit
def _sums(leaves: list[jax.Array]) -> list[tuple[jax.Array, jax.Array]]:
    """The checksums of each leaf, in integers throughout, so that every kind of device agrees."""

    def pair(leaf: jax.Array) -> tuple[jax.Array, jax.Array]:
        bits = leaf.view(f"uint{8 * leaf.dtype.itemsize}").astype(jnp.uint32)
        if leaf.dtype == jnp.bfloat16:
            bits <<= 16  # as the same value in float32
        to_even = (bits >> 16) & 1
        bfloat16_bits = (bits + 0x7FFF + to_even) >> 16
        return bits.sum(), bfloat16_bits.sum()

    return [pair(leaf) for leaf in leaves]


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences Orbax, which logs a failure from each of its threads before it raises it. $HINTRL_DEBUG keeps that."""
    logger = logging.getLogger("absl")
    level = logger.level
    in_thread = threading.excepthook
    unraisable = sys.unraisablehook

    def unless_orbax(raised: Any) -> None:
        if not type(raised.thread).__module__.startswith("orbax"):
            in_thread(raised)

    def unless_late(raised: Any) -> None:
        if "Event loop is closed" not in str(raised.exc_value):  # a write that ended after the first had failed
            unraisable(raised)

    if not os.environ.get("HINTRL_DEBUG"):
        threading.excepthook = unless_orbax
        sys.unraisablehook = unless_late
        logger.setLevel(logging.CRITICAL)
        logging.getLogger("asyncio").addFilter(_is_not_tensorstores)  # it stays: tasks are logged when they are freed
    try:
        yield
    finally:
        threading.excepthook = in_thread
        sys.unraisablehook = unraisable
        logger.setLevel(level)


def _cause_of(error: Exception) -> str:
    """TensorStore's message ends in the system's own reason, and then in details in brackets."""
    line = first_line(error.__cause__ or error)
    message, *details = re.split(r" \[(?:\w+|source locations)=", line)
    return (message.rpartition(": ")[2] if details else line)[:160]


def _is_not_tensorstores(record: logging.LogRecord) -> bool:
    return not (record.exc_info and re.search("OCDBT|TensorStore|os_error_code", str(record.exc_info[1])))
