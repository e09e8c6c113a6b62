"""Orbax checkpoints: the trained params, the optimiser's state and the run's progress. Each is whole or absent."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

from hintrl.errors import HintRLError, first_line
from hintrl.learning.optimizer import Optimizer
from hintrl.learning.update import TrainState
from hintrl.model.spec import Params
from hintrl.parallel.hosts import everywhere
from hintrl.support import storage

COMMIT_FILE = "commit_success.txt"  # Orbax writes it last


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
    tokens_sampled: int = 0
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_accuracy: float = -1.0
    memory: dict[str, dict[str, Any]] = field(default_factory=dict)  # by problem id


def saved_steps(folder: storage.Name) -> list[int]:
    found = storage.locate(folder).iterdir() if storage.locate(folder).exists() else ()
    return sorted(int(path.name) for path in found if path.name.isdigit() and (path / COMMIT_FILE).exists())


def read_progress(folder: storage.Path, step: int) -> Progress:
    with _reading(folder / str(step)):
        return Progress(**json.loads((folder / str(step) / "progress" / "metadata").read_bytes()))


@everywhere
def read_state(folder: storage.Path, step: int, optimizer: Optimizer) -> tuple[Params, Any]:
    """The trained params and the optimiser's state, on the optimiser's mesh, whatever mesh saved them."""
    like, saved = optimizer.abstract_state(), folder / str(step)
    found = [read_arrays(saved / name, item) for name, item in _optimizer_items(optimizer, like).items()]
    state = jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(found))
    return read_arrays(saved / "params", optimizer.abstract_params()), state


def _optimizer_items(optimizer: Optimizer, state: Any) -> dict[str, Any]:
    """The state's leaves, in their order. An optimiser that keeps nothing has no item."""
    if not optimizer.function:
        return {"adam": state[0]._asdict()}
    paths = enumerate(jax.tree.leaves_with_path(state))
    named = {f"{n:06}_{jax.tree_util.keystr(path, simple=True, separator='_')}": leaf for n, (path, leaf) in paths}
    return {"optimizer": named} if named else {}


def read_arrays(path: storage.Path, like: Any) -> Any:
    """`like` gives each array's shape, dtype and sharding. Reading changes nothing in the folder.

    Arrays that this process holds whole are read without the other hosts.
    """
    alone = all(leaf.sharding.is_fully_addressable for leaf in jax.tree.leaves(like))
    me = jax.process_index()
    options = (
        ocp.options.MultiprocessingOptions(me, {me}, f"read{me}") if alone else ocp.options.MultiprocessingOptions()
    )
    with _reading(path), ocp.StandardCheckpointer(multiprocessing_options=options) as reader:
        return reader.restore(storage.absolute(path), like)


@everywhere
def write_frozen(path: storage.Path, params: Params) -> None:
    """The weights that LoRA leaves alone are stored once."""
    with ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler(), temporary_path_class=_commit_style(path)) as writer:
        writer.save(storage.absolute(path), params, force=True)


@contextmanager
def _reading(path: storage.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise HintRLError(
            f"Cannot read the checkpoint {path} ({first_line(error)}). Move its step away to use an earlier one."
        ) from error


def _commit_style(path: storage.Path) -> Any:
    """Where nothing can be renamed, a checkpoint is written in place and is whole once its commit file is there."""
    return ocp.path.atomicity.CommitFileTemporaryPath if storage.is_object_store(path) else None


class _Retention(ocp.checkpoint_managers.PreservationPolicy):
    def __init__(self, settings: CheckpointSettings) -> None:
        self.settings = settings
        self.best_step: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps, period = [checkpoint.step for checkpoint in checkpoints], self.settings.keep_every_steps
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
    arrays = {"params": state.params, **_optimizer_items(state.rule.optimizer, state.optimizer_state)}
    items = {name: ocp.args.StandardSave(tree) for name, tree in arrays.items()}
    manager.save(
        progress.step, args=ocp.args.Composite(**items, progress=ocp.args.JsonSave(asdict(progress))), force=True
    )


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
        self._folder, self._settings = folder, settings
        whole = saved_steps(folder)
        self.last_step = max(whole, default=0)
        for path in folder.iterdir() if folder.exists() else ():  # what a killed save left
            unfinished = "orbax-checkpoint-tmp" in path.name or (path.name.isdigit() and int(path.name) not in whole)
            if unfinished and path.is_dir():
                path.rmtree()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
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
        return (
            f"The last whole checkpoint is {self._folder / str(steps[-1])}."
            if steps
            else "No checkpoint was saved yet."
        )

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise HintRLError(
                f"Saving a checkpoint failed ({first_line(error)[:300]}). {self.describe_last()}"
            ) from error
