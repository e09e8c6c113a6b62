"""Chooses each kernel's block sizes by timing them, and falls back on another kernel where none of them works."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from hintrl.errors import first_line
from hintrl.model.attention.hopper import FusedPaged
from hintrl.model.attention.kernels import Kernel, as_json, block_sizes_to_time, from_json, stand_in_for
from hintrl.model.attention.trials import Trial
from hintrl.support import storage
from hintrl.support.children import ChildFailed, call_in_child
from hintrl.support.logs import activity, log
from hintrl.support.seeding import derive_seed

FORMAT_VERSION = 1
# Rounding gives a third of these or less. A wrong mask or page gives about 1.
MOST_ERROR = {"bfloat16": 0.08, "float32": 2e-3}
TRIAL_SECONDS = 180
# The child takes what it needs of the card's memory that the run has left.
BESIDE_THE_RUN = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class Attempt(NamedTuple):
    kernel: Kernel
    seconds: float | None = None
    fault: str = ""

    def __str__(self) -> str:
        if self.fault:
            return f"{self.kernel}: {self.fault}"
        return f"{self.kernel}: agrees" + (f", {1000 * self.seconds:.3f} ms" if self.seconds else "")


@dataclasses.dataclass(frozen=True)
class Chosen:
    kernel: Any
    case: str  # the chip, the libraries and the shapes. A choice holds for no others
    attempts: tuple[Attempt, ...]

    def as_json(self) -> dict[str, Any]:
        attempts = [{**attempt._asdict(), "kernel": as_json(attempt.kernel)} for attempt in self.attempts]
        return {"format": FORMAT_VERSION, "case": self.case, "chosen": as_json(self.kernel), "attempts": attempts}


def choose_kernel(usual: Kernel, trials: Sequence[Trial], stored: Mapping[str, Any] | None = None) -> Chosen:
    """The fastest size of `usual` that agrees with the plain kernel in all the trials, or else its stand-in.

    A choice that is `stored` with a run, or cached, is checked again but not timed, so that rounding stays as it was.
    """
    case = f"{type(usual).__name__} on {describe_device()}, for {', '.join(map(_describe, trials))}"
    candidates = block_sizes_to_time(usual)
    for record in (stored, _cached(case)):
        earlier = _earlier_choice(record, case)
        if earlier and earlier.kernel in candidates and not _attempt(earlier.kernel, trials, timed=False).fault:
            return earlier

    with activity(f"Checking and timing {type(usual).__name__}, at {len(candidates)} block size(s)", announce=True):
        attempts = tuple(_attempt(kernel, trials, timed=True) for kernel in candidates)
    working = [attempt for attempt in attempts if not attempt.fault]
    if not working:
        return fall_back(Chosen(usual, case, attempts), trials)
    if len(working) < len(attempts):
        failed = "\n  ".join(str(attempt) for attempt in attempts if attempt.fault)
        log.warning("Some block sizes do not work here, and are not used:\n  %s", failed)
    fastest = min(working, key=lambda attempt: attempt.seconds or 0)
    log.info("Chose %s", fastest)
    chosen = Chosen(fastest.kernel, case, attempts)
    _cache(chosen)
    return chosen


def fall_back(chosen: Chosen, trials: Sequence[Trial]) -> Chosen:
    """The choice with the kernel's stand-in. It warns of the faults. This is not cached, since the cause may pass."""
    stand_in = stand_in_for(chosen.kernel, trials[0].platform)
    log.warning(
        "An attention kernel does not work here, so %s takes its place. Results are right, but slower.\n"
        "Please report these lines, with the output of `hintrl check`:\n  %s\n  %s",
        type(stand_in).__name__,
        chosen.case,
        "\n  ".join(str(attempt) for attempt in chosen.attempts if attempt.fault),
    )
    if stand_in != trials[0].plain:
        stand_in = choose_kernel(stand_in, trials).kernel
    return dataclasses.replace(chosen, kernel=stand_in)


def describe_device() -> str:
    device = jax.local_devices()[0]
    runtime = " ".join(device.client.platform_version.split())
    return f"{device.device_kind} (jax {jax.__version__}, {runtime})"


def _describe(trial: Trial) -> str:
    K, Q, H = trial.heads
    return f"{K} x {Q} heads of {H} in {trial.dtype}" + (" with a window" if trial.windowed else "")


def _attempt(kernel: Kernel, trials: Sequence[Trial], timed: bool) -> Attempt:
    """The kernel's fault, or its seconds. One that could hang or abort is tried in a process of its own."""
    if not isinstance(kernel, FusedPaged):
        return _attempt_here(kernel, trials, timed)
    try:
        return call_in_child(_attempt_here, kernel, trials, timed, environment=BESIDE_THE_RUN, seconds=TRIAL_SECONDS)
    except ChildFailed as error:
        return Attempt(kernel, fault=f"failed ({error})")


def _attempt_here(kernel: Kernel, trials: Sequence[Trial], timed: bool) -> Attempt:
    fault = _fault_of(kernel, trials)
    if fault or not timed:
        return Attempt(kernel, fault=fault)
    try:
        return Attempt(kernel, seconds=sum(trial.seconds(kernel) for trial in trials))
    except Exception as error:
        return Attempt(kernel, fault=f"failed ({first_line(error)})")


def _fault_of(kernel: Kernel, trials: Sequence[Trial]) -> str:
    """Why the kernel cannot be used, or "" if it can."""
    for trial in trials:
        try:
            error = trial.error(kernel)
        except Exception as failure:  # a kernel's compiler raises all kinds
            return f"failed ({first_line(failure)})"
        if not error <= MOST_ERROR[trial.dtype]:
            return f"disagrees with the plain form (a token is off by {error:.2g} of its size)"
    return ""


def _earlier_choice(record: Mapping[str, Any] | None, case: str) -> Chosen | None:
    if not record or record.get("format") != FORMAT_VERSION or record["case"] != case:
        return None
    attempts = [Attempt(from_json(one["kernel"]), one["seconds"], one["fault"]) for one in record["attempts"]]
    return Chosen(from_json(record["chosen"]), case, tuple(attempts))


def _cache_file(case: str) -> storage.Path:
    return storage.locate(storage.cache_folder() / "kernels" / f"{derive_seed(case):016x}.json")


def _cached(case: str) -> Mapping[str, Any] | None:
    try:
        return json.loads(_cache_file(case).read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        log.warning("Cannot read %s (%s), so the kernel is timed again.", _cache_file(case), first_line(error))
        return None


def _cache(chosen: Chosen) -> None:
    file = _cache_file(chosen.case)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        storage.write_whole(file, json.dumps(chosen.as_json(), indent=2))
    except OSError as error:
        log.warning("Cannot write %s (%s), so the next run will time the kernel again.", file, first_line(error))
