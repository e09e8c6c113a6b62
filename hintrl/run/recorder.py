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
        self.history, self.journal = history, storage.Journal(file, history)
        self._trackers, self._on_step = trackers, on_step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.journal.flush()
        self._trackers.close()

    def add(self, step: int, metrics: Mapping[str, float]) -> Metrics:
        failures = {"trackers/failures": self._trackers.failures} if self._trackers.failures else {}
        row = {"step": step, **dict(sorted({**dict.fromkeys(ALWAYS_LOGGED, 0), **metrics, **failures}.items()))}
        self.journal.add(row)
        self.history.append(row)
        self._trackers.log(measured(row))
        if "eval/accuracy" in row:
            log.info(
                "step %d: hint-free accuracy %.3f on %d problems", step, row["eval/accuracy"], row["eval/problems"]
            )
        if self._on_step:
            self._on_step(row)
        return row


def throughput(model: Decoder, metrics: Mapping[str, float]) -> Metrics:
    """Useful work only: response tokens through the matrices. Prompts, attention, padding and recomputation are not."""
    sampled, trained = metrics.get("tokens/sampled", 0), metrics["tokens/trained"]
    flops = model.spec.weights_per_token * (2 * sampled + (4 if model.lora else 6) * trained) / metrics["time/step"]
    peak = slices.peak_flops(model.layout.mesh.devices.flat[0].device_kind)
    return {
        "time/sampled_tokens_per_second": sampled / metrics["time/sample"],
        "time/trained_tokens_per_second": trained / metrics["time/update"],
        "time/model_flops_per_second": flops,
        **({"time/model_flop_utilisation": flops / peak / model.layout.mesh.size} if peak else {}),
    }
