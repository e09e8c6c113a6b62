"""Orbax checkpoints: the params, Adam's state, and the run's progress. A checkpoint is whole or absent."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import orbax.checkpoint as ocp

from hintrl.errors import HintRLError, first_line
from hintrl.model.decoder import Params
from hintrl.rl.optimizer import TrainState


@dataclass(frozen=True)
class CheckpointSettings:
    """The config's `checkpoint` section describes each field."""

    every_steps: int
    keep_last: int
    keep_best: bool
    keep_every_steps: int


@dataclass
class Progress:
    """All that a run must remember beside its arrays. Randomness needs nothing: it derives from the step."""

    step: int = 0
    problems_drawn: int = 0
    tokens_sampled: int = 0
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_accuracy: float = -1.0
    memory: dict[str, dict[str, Any]] = field(default_factory=dict)  # by problem id


def saved_steps(folder: Path) -> list[int]:
    """Orbax gives a folder its step's name only once it is whole."""
    return sorted(int(path.name) for path in folder.glob("[0-9]*") if path.name.isdigit())


def read_progress(folder: Path, step: int) -> Progress:
    try:
        return Progress(**json.loads((folder / str(step) / "progress" / "metadata").read_bytes()))
    except (OSError, ValueError) as error:
        raise _unreadable(folder, step, error) from error


def read_params(folder: Path, step: int, like: Any) -> Params:
    """`like` gives each array's shape, dtype and sharding. Reading changes nothing in the folder."""
    return _read(folder, step, "params", like)


def read_state(folder: Path, step: int, like: TrainState) -> TrainState:
    adam = _read(folder, step, "adam", like.adam._asdict())
    return TrainState(read_params(folder, step, like.params), like.adam._replace(**adam))


def _read(folder: Path, step: int, item: str, like: Any) -> Any:
    try:
        with ocp.StandardCheckpointer() as reader:
            return reader.restore(folder.resolve() / str(step) / item, like)
    except Exception as error:
        raise _unreadable(folder, step, error) from error


def _unreadable(folder: Path, step: int, error: Exception) -> HintRLError:
    return HintRLError(
        f"Cannot read the checkpoint {folder / str(step)} ({first_line(error)}). Move it away to use an earlier one."
    )


class _Retention(ocp.checkpoint_managers.PreservationPolicy):
    def __init__(self, settings: CheckpointSettings) -> None:
        self.settings = settings
        self.best_step: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps, period = [checkpoint.step for checkpoint in checkpoints], self.settings.keep_every_steps
        kept = {*sorted(steps)[-self.settings.keep_last :], self.best_step}
        return [step in kept or bool(period and step % period == 0) for step in steps]


class CheckpointWriter:
    """Saves in the background. Old checkpoints go only once the new one is whole."""

    def __init__(self, folder: Path, settings: CheckpointSettings) -> None:
        self._folder = folder
        self._retention = _Retention(settings)
        options = ocp.CheckpointManagerOptions(preservation_policy=self._retention, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)
        self.last_step: int = self._manager.latest_step() or 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()
        self._manager.close()

    def save(self, state: TrainState, progress: Progress) -> None:
        if progress.step == self.last_step:
            return
        self.wait()
        self._retention.best_step = progress.best_step
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(state.params),
            adam=ocp.args.StandardSave(state.adam._asdict()),
            progress=ocp.args.JsonSave(asdict(progress)),
        )
        try:
            self._manager.save(progress.step, args=items, force=True)
        except Exception as error:
            raise self._failure(error) from error
        self.last_step = progress.step

    def wait(self) -> None:
        try:
            self._manager.wait_until_finished()
        except Exception as error:
            raise self._failure(error) from error

    def describe_last(self) -> str:
        steps = saved_steps(self._folder)
        return (
            f"The last whole checkpoint is {self._folder / str(steps[-1])}."
            if steps
            else "No checkpoint was saved yet."
        )

    def _failure(self, error: Exception) -> HintRLError:
        return HintRLError(f"Saving a checkpoint failed ({first_line(error)[:300]}). {self.describe_last()}")
