"""Where a step's metrics go: `metrics.jsonl`, the trackers, the log and the caller."""

from collections.abc import Callable, Mapping
from typing import Self

from hintrl.model.decoder import Decoder
from hintrl.parallel import slices
from hintrl.run.metrics import ALWAYS_LOGGED, Metrics, measured
from hintrl.run.trackers import Trackers
from hintrl.support import storage
from hintrl.support.logs import log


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
        if "eval/loss" in row:
            log.info("step %d: held-out loss %.3f", row["step"], row["eval/loss"])
        if self._on_step:
            self._on_step(row)


def throughput(model: Decoder, metrics: Mapping[str, float]) -> Metrics:
    """Useful work only: response tokens through the matrices. Prompts, attention, padding and recomputation are not."""
    sampled = metrics.get("tokens/sampled", 0)
    trained = metrics["tokens/trained"]
    flops_per_weight = 2 * sampled + (4 if model.lora else 6) * trained
    flops_per_second = model.spec.weights_per_token * flops_per_weight / metrics["time/step"]
    rates = {
        "time/sampled_tokens_per_second": sampled / metrics["time/sample"],
        "time/trained_tokens_per_second": trained / metrics["time/update"],
        "time/model_flops_per_second": flops_per_second,
    }
    peak = slices.peak_flops(model.layout.mesh.devices.flat[0].device_kind)
    if peak:
        rates["time/model_flop_utilisation"] = flops_per_second / peak / model.layout.mesh.size
    return rates
