"""Where a step's metrics go: `metrics.jsonl`, the log, the caller, and TensorBoard, Weights & Biases or SwanLab."""

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from hintrl.errors import HintRLError, first_line, how_to_install, suggest
from hintrl.model.decoder import Decoder
from hintrl.parallel import slices
from hintrl.support import storage
from hintrl.support.logs import log
from hintrl.workdir.metrics import ALWAYS_LOGGED, Metrics, has_graded_rewards, measured, reward_in

Logged = Mapping[str, float]


@dataclass(frozen=True)
class TrackedRun:
    id: str  # the workdir's, so that a resumed run continues the same tracker run
    workdir: storage.Path
    project: str
    config: Mapping[str, Any]
    next_step: int

    @property
    def local_folder(self) -> str:
        """Trackers append to their files, which an object store cannot take."""
        folder = (
            storage.cache_folder() / "trackers" / self.id if storage.is_object_store(self.workdir) else self.workdir
        )
        folder.mkdir(parents=True, exist_ok=True)
        return os.fspath(folder)


class Tracker(NamedTuple):
    log: Callable[[Logged], object]
    close: Callable[[], object]


def _tensorboard(run: TrackedRun) -> Tracker:
    from tensorboardX import SummaryWriter

    folder = os.path.join(run.local_folder, "tensorboard")
    writer = SummaryWriter(folder, purge_step=run.next_step, filename_suffix=f".{run.next_step}", flush_secs=10)

    def upload() -> None:
        if storage.is_object_store(run.workdir):
            storage.upload(folder, run.workdir / "tensorboard")

    def add(row: Logged) -> None:
        for name in row.keys() - {"step"}:
            writer.add_scalar(name, row[name], row["step"])
        if "eval/accuracy" in row:
            writer.flush()
            upload()

    def close() -> None:
        writer.close()
        upload()

    return Tracker(add, close)


def _wandb(run: TrackedRun) -> Tracker:
    import wandb

    tracked = wandb.init(
        project=run.project,
        name=run.workdir.name,
        id=run.id,
        resume="allow",
        dir=run.local_folder,
        config=dict(run.config),
    )
    tracked.define_metric("*", step_metric="step")  # its own step counter refuses the steps that a resume repeats
    return Tracker(lambda row: tracked.log(dict(row)), tracked.finish)


def _swanlab(run: TrackedRun) -> Tracker:
    import swanlab

    folder = os.path.join(run.local_folder, "swanlab")
    tracked = swanlab.init(
        project=run.project, name=run.workdir.name, id=run.id, resume="allow", log_dir=folder, config=dict(run.config)
    )
    return Tracker(lambda row: tracked.log(dict(row), step=int(row["step"])), tracked.finish)


_KINDS = {"tensorboard": ("tensorboardX", _tensorboard), "wandb": ("wandb", _wandb), "swanlab": ("swanlab", _swanlab)}


def check_trackers(names: Sequence[str], installed: bool = True) -> None:
    for name in names:
        if name not in _KINDS:
            raise HintRLError(f"There is no tracker {name}. {suggest(name, _KINDS)}")
        if installed and not importlib.util.find_spec(_KINDS[name][0]):
            raise HintRLError(f"The tracker {name} needs its extra. {how_to_install(name)}")


class Trackers:
    """The trackers of a run. `metrics.jsonl` is the record, so a tracker's failure never ends training."""

    def __init__(self, names: Sequence[str], run: TrackedRun) -> None:
        self.failures = 0
        self._warned: set[str] = set()
        opened = {name: self._attempt(name, _KINDS[name][1], run) for name in names}
        self._open = {name: tracker for name, tracker in opened.items() if tracker}

    def log(self, row: Logged) -> None:
        for name, tracker in self._open.items():
            self._attempt(name, tracker.log, row)

    def close(self) -> None:
        for name, tracker in self._open.items():
            self._attempt(name, tracker.close)

    def _attempt(self, name: str, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            self.failures += 1
            if name not in self._warned:
                self._warned.add(name)
                log.warning(
                    "%s failed (%s). Training goes on; trackers/failures counts these.", name, first_line(error)
                )
            return None


class Recorder:
    def __init__(
        self,
        file: storage.Path,
        history: list[Metrics],
        trackers: Trackers,
        on_step: Callable[[Metrics], object] | None,
    ) -> None:
        self.history = history
        self.journal = storage.Journal(file, history)
        self._trackers = trackers
        self._on_step = on_step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.journal.flush()
        self._trackers.close()

    def add(self, step: int, metrics: Mapping[str, float]) -> Metrics:
        values = {**dict.fromkeys(ALWAYS_LOGGED, 0), **metrics}
        if self._trackers.failures:
            values["trackers/failures"] = self._trackers.failures
        row = {"step": step, **dict(sorted(values.items()))}
        self.journal.add(row)
        self.history.append(row)
        self._publish(row, measured(row))
        return row

    def add_to_last(self, metrics: Mapping[str, float]) -> None:
        """Completes the last row, whose evaluation was cut short by a stop."""
        row = self.history[-1]
        self.history[-1] = {"step": row["step"], **dict(sorted({**row, **metrics}.items()))}
        self.journal = storage.Journal(self.journal.path, self.history)
        self._publish(self.history[-1], {"step": row["step"], **metrics})

    def _publish(self, row: Metrics, news: Metrics) -> None:
        self._trackers.log(news)
        if "eval/accuracy" in row:
            accuracy = row["eval/accuracy"]
            log.info("step %d: hint-free accuracy %.3f on %d problems", row["step"], accuracy, row["eval/problems"])
        reward = reward_in(row)
        if reward and has_graded_rewards([row]):
            log.info("step %d: hint-free reward %s", row["step"], reward.as_text())
        if "eval/loss" in row:
            log.info("step %d: held-out loss %.3f", row["step"], row["eval/loss"])
        if row.get("eval/loss_too_long"):
            log.warning("eval/loss leaves out %d row(s) that pass the model's context.", row["eval/loss_too_long"])
        if self._on_step:
            self._on_step(row)


def throughput(model: Decoder, metrics: Mapping[str, float]) -> Metrics:
    """A step's rates of tokens and of FLOPs."""
    sampled = metrics.get("tokens/sampled", 0)
    trained = metrics["tokens/trained"]
    flops_per_second = metrics["flops/total"] / metrics["time/step"]
    rates = {
        "time/sampled_tokens_per_second": sampled / metrics["time/sample"],
        "time/trained_tokens_per_second": trained / metrics["time/update"],
        "time/model_flops_per_second": flops_per_second,
    }
    peak = slices.peak_flops(model.layout.mesh.devices.flat[0].device_kind)
    if peak:
        rates["time/model_flop_utilisation"] = flops_per_second / peak / model.layout.mesh.size
    return rates
