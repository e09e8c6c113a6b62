"""Orbax checkpoints: the trained params, the optimiser's state and the run's progress. Each is whole or absent."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Self, TypeVar

import jax
import orbax.checkpoint as ocp

from hintrl.errors import HintRLError
from hintrl.learning.optimizer import Optimizer
from hintrl.learning.update import Rule, TrainState
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.run.checksums import Checksums, checksums_of, matches
from hintrl.run.orbax_errors import cause_of, quietly
from hintrl.run.unfinished import COMMIT_FILE, clear_killed_save
from hintrl.support import storage

T = TypeVar("T")
GUIDE_ITEM = "teacher"
SUMS_FILE = "checksums.json"


@dataclass(frozen=True)
class CheckpointSettings:
    """The config's `checkpoint` section describes each field."""

    every_steps: int
    every_minutes: float
    keep_last: int
    keep_best: bool
    keep_every_steps: int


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


def read_progress(folder: storage.Path, step: int) -> Progress:
    return _or_name_an_earlier(folder, step, lambda at: Progress(**_read_note(folder / str(at))[0]))


@everywhere
def read_state(folder: storage.Path, step: int, rule: Rule) -> tuple[Params, Any, Params]:
    """The trained params, the optimiser's state and any moving guide, on the rule's mesh, whichever saved them."""
    like_params = rule.optimizer.abstract_params()
    like_state = rule.optimizer.abstract_state()
    found = read_items(folder, step, _items(rule, like_params, like_state, like_params))
    params = found.pop("params")
    guide = found.pop(GUIDE_ITEM, {})
    optimizer_state = jax.tree.unflatten(jax.tree.structure(like_state), jax.tree.leaves(found))
    return params, optimizer_state, guide


def _items(rule: Rule, params: Any, optimizer_state: Any, guide: Any) -> dict[str, Any]:
    items = {"params": params, **_optimizer_items(rule.optimizer, optimizer_state)}
    if rule.loss.guide_moves:
        items[GUIDE_ITEM] = guide
    return items


def read_items(folder: storage.Path, step: int, like: Mapping[str, Any]) -> dict[str, Any]:
    """`like` gives each array's shape, dtype and sharding. Reading changes nothing in the folder."""

    def read(at: int) -> dict[str, Any]:
        sums = _read_note(folder / str(at))[1]
        return {name: _read_arrays(folder / str(at) / name, item, sums.get(name)) for name, item in like.items()}

    return _or_name_an_earlier(folder, step, read)


def read_frozen(path: storage.Path, like: Any) -> Params:
    try:
        sums = storage.read_json(path / SUMS_FILE) if (path / SUMS_FILE).exists() else None
        return _read_arrays(path, like, sums)
    except Exception as error:
        raise HintRLError(f"Cannot read the frozen weights {path} ({cause_of(error)}).") from error


def _read_note(saved: storage.Path) -> tuple[dict[str, Any], dict[str, Checksums]]:
    note = json.loads((saved / "progress" / "metadata").read_bytes())
    stored_digest = note.pop("digest", None)  # older checkpoints have none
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
        cause = cause_of(error)
    good = next((at for at in reversed(saved_steps(folder)) if at < step and is_good(at)), None)
    way_on = f"The last good step is {good}: open it as DIR@{good}, or move the later ones away to resume."
    raise HintRLError(
        f"The checkpoint {folder / str(step)} is damaged ({cause}). {way_on if good else 'No earlier one is good.'}"
    )


def _optimizer_items(optimizer: Optimizer, state: Any) -> dict[str, Any]:
    """The state's leaves, in their order. An optimiser that keeps nothing has no item."""
    if not optimizer.function:
        return {"adam": state[0]._asdict()}
    named = {}
    for number, (path, leaf) in enumerate(jax.tree.leaves_with_path(state)):
        name = jax.tree_util.keystr(path, simple=True, separator="_")
        named[f"{number:06}_{name}"] = leaf
    return {"optimizer": named} if named else {}


def _read_arrays(path: storage.Path, like: Any, sums: Checksums | None) -> Any:
    """Arrays that this process holds whole are read without the other hosts. Older checkpoints have no `sums`."""
    alone = all(leaf.sharding.is_fully_addressable for leaf in jax.tree.leaves(like))
    me = jax.process_index()
    options = (
        ocp.options.MultiprocessingOptions(me, {me}, f"read{me}") if alone else ocp.options.MultiprocessingOptions()
    )
    with quietly(), ocp.StandardCheckpointer(multiprocessing_options=options) as reader:
        arrays = reader.restore(storage.absolute(path), like)
    if sums is not None and not matches(arrays, sums):
        raise ValueError(f"the checksum of {path.name} is wrong")
    return arrays


@everywhere
def write_frozen(path: storage.Path, params: Params) -> None:
    """The weights that LoRA leaves alone are stored once."""
    with ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler(), temporary_path_class=_commit_style(path)) as writer:
        writer.save(storage.absolute(path), params, force=True)
    sums = checksums_of(params)
    if jax.process_index() == 0:
        storage.write_whole(path / SUMS_FILE, json.dumps(sums))


def _commit_style(path: storage.Path) -> Any:
    """Where nothing can be renamed, a checkpoint is written in place and is whole once its commit file is there."""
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
def _start_saving(folder: storage.Path, settings: CheckpointSettings, state: TrainState, progress: Progress) -> None:
    if folder not in _open:
        retention = _Retention(settings)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=retention, temporary_path_class=_commit_style(folder)
        )
        _open[folder] = ocp.CheckpointManager(storage.absolute(folder), options=options), retention
    manager, retention = _open[folder]
    retention.best_step = progress.best_step
    arrays = _items(state.rule, state.params, state.optimizer_state, state.guide)
    items = {name: ocp.args.StandardSave(tree) for name, tree in arrays.items()}
    note = {**asdict(progress), "checksums": {name: checksums_of(tree) for name, tree in arrays.items()}}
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
        self.last_step = max(saved_steps(folder), default=0)
        clear_killed_save(folder, self.last_step)

    def __enter__(self) -> Self:
        self._exits.enter_context(quietly())
        return self

    def __exit__(self, *_: object) -> None:
        with self._exits:
            self.wait(close=True)

    def save(self, state: TrainState, progress: Progress) -> None:
        if progress.step != self.last_step:
            self.wait()
            with self._saving():
                _start_saving(self._folder, self._settings, state, progress)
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
            raise HintRLError(f"Saving a checkpoint failed ({cause_of(error)}). {self.describe_last()}") from error
