"""`hintrl check`"""

import logging
import math
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated

import jax

from hintrl.commands.flags import Flag
from hintrl.commands.train import train
from hintrl.configs.backbones.sizes import MEDIAN_LENGTHS, SIZES
from hintrl.errors import HintRLError, first_line, suggest
from hintrl.keys import KEYS
from hintrl.model.attention.autotune import describe_device
from hintrl.parallel import hosts
from hintrl.parallel.compiler_flags import COMPILERS, flags_as_suspects
from hintrl.planning import random_runs
from hintrl.planning.random_runs import RandomStep
from hintrl.planning.workload import Workload
from hintrl.support import storage
from hintrl.support.logs import activity, log, show_logs
from hintrl.workdir.files import versions

PART_SECONDS = 470.0
DEMO_HOURS = 4 / 60
SMALL = "Qwen/Qwen2.5-0.5B"
LARGE = "Qwen/Qwen2.5-3B"
CAPS = {SMALL: 640, LARGE: 3000}  # their recipes'
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 256}
MOST_MEAN_GAP = 0.1  # nats a token. bfloat16 gives a few hundredths, and a wrong mask several tenths
LEARNT = 0.25  # rounding decides when the demo gets further. A guess is right once in 100,000


@dataclass
class Findings:
    """What `check` returns. Printed, it is the block to send."""

    lines: list[str] = field(default_factory=list)
    has_failed: bool = False

    def add(self, line: str, is_fine: bool = True) -> None:
        self.has_failed |= not is_fine
        self.lines.append(line if is_fine else f"{line} (FAILED)")
        log.info("%s", self.lines[-1])

    def __str__(self) -> str:
        verdict = "FAIL" if self.has_failed else "PASS"
        return "\n".join(["Please send us all of this block:", "```", *self.lines, verdict, "```"])


@dataclass(frozen=True)
class _Checker:
    findings: Findings
    workdir: storage.Name
    attention: str

    def numerics(self) -> None:
        """Checks two layers of each model, since random weights let rounding grow with depth as trained ones do not."""
        for name in (SMALL,) if _is_cpu() else (SMALL, LARGE):
            whole = _step(name)
            step = whole._replace(sizes={**whole.sizes, "num_hidden_layers": 2}, cap=min(whole.cap, 640), problems=1)
            self.findings.add(f"  two layers of {_label(name)}")
            run = random_runs.run_for(step, self.attention)
            for chosen in run.kernel_choices.values():
                for attempt in chosen.attempts:
                    self.findings.add(f"    {attempt}" + " (chosen)" * (attempt.kernel == chosen.kernel))
                if not any(attempt.kernel == chosen.kernel for attempt in chosen.attempts):
                    self.findings.add(f"    {chosen.kernel} stands in", is_fine=False)
            sampled, scored = random_runs.gaps_to_float32(run, step)
            gaps = f"    mean gap to float32, in nats a token: sampler {sampled:.3f}, trainer {scored:.3f}"
            self.findings.add(gaps, is_fine=sampled < MOST_MEAN_GAP and scored < MOST_MEAN_GAP)
            self._add_gradient(random_runs.update_speed(run, step)[1])

    def small(self) -> None:
        self._speed(SMALL)

    def demo(self) -> None:
        def stop_when_learnt(row: dict[str, float]) -> None:
            if row.get("eval/accuracy", 0) >= LEARNT:
                signal.raise_signal(signal.SIGTERM)

        if jax.process_count() > 1 and not self.workdir:
            self.findings.add("  left out, since on several hosts it needs a --workdir that they share")
            return
        keys = {"steps": 1 if _is_cpu() else 600, "max_hours": DEMO_HOURS}
        with tempfile.TemporaryDirectory() as scratch:
            run = train("demo:hint", self.workdir or scratch, keys, stop_when_learnt)
        if run.signal == signal.SIGINT:
            raise KeyboardInterrupt
        accuracy = run.accuracy or 0.0
        has_learnt = run.metrics[1]["optim/grad_norm"] > 0 if _is_cpu() else accuracy >= LEARNT
        self.findings.add(f"  hint-free accuracy {accuracy:.2f} at step {run.step}", is_fine=has_learnt)

    def large(self) -> None:
        if _is_cpu():
            self.findings.add("  left out on a CPU")
        else:
            self._speed(LARGE)

    def _speed(self, name: str) -> None:
        step = _step(name)
        run = random_runs.run_for(step, self.attention)
        meshes = f"the update on {run.layout.shape}, and decoding on {run.layout.for_decoding().shape}"
        self.findings.add(f"  {_label(name)}{' with LoRA' if run.model.lora else ''}: {meshes}")
        self.findings.add(f"    decoding: {random_runs.decoding_speed(run, step)}")
        speed, norm = random_runs.update_speed(run, step)
        self.findings.add(f"    update: {speed}")
        self._add_gradient(norm)

    def _add_gradient(self, norm: float) -> None:
        suspects = "" if math.isfinite(norm) else flags_as_suspects(jax.default_backend())
        self.findings.add(f"    the gradient's norm: {norm:.3g}. {suspects}".rstrip(), is_fine=0 < norm < math.inf)


PARTS: dict[str, Callable[[_Checker], None]] = {  # the most telling first
    "numerics": _Checker.numerics,
    "small": _Checker.small,
    "demo": _Checker.demo,
    "large": _Checker.large,
}


@hosts.command
def check(
    parts: Annotated[Sequence[str], Flag(f"some of {', '.join(PARTS)}", "PART", nargs="+")] = tuple(PARTS),
    workdir: Annotated[storage.Name, Flag("for the demo; on a pod, a new gs:// path", "DIR")] = "",
    attention: Annotated[str, Flag("the kernels, as model.attention names them", "NAME")] = "auto",
) -> Findings:
    """Checks this machine's devices on random weights and on the demo. It needs no network. A CPU gets tiny sizes.

    A part that passes 8 minutes is taken to hang. The findings so far are then printed, and the process ends.
    """
    show_logs()
    parts = [parts] if isinstance(parts, str) else parts
    for name, known in [*((part, PARTS) for part in parts), (attention, KEYS["model.attention"].choices)]:
        if name not in known:
            raise HintRLError(f"hintrl check does not know {name!r}. {suggest(name, known)}")

    findings = Findings()
    findings.add(f"{jax.device_count()} × {describe_device()}, on {jax.process_count()} host(s)")
    findings.add(", ".join(f"{name} {version}" for name, version in versions().items()))
    if compiler := COMPILERS.get(jax.default_backend()):
        findings.add(f"{compiler.variable}={os.environ.get(compiler.variable, '')}")
    checker = _Checker(findings, workdir, attention)
    for name in (name for name in PARTS if name in parts):
        with _part(name, findings):
            PARTS[name](checker)
    return findings


@contextmanager
def _part(name: str, findings: Findings) -> Iterator[None]:
    """Adds a part's warnings, its error and its time to the findings. The next part runs even if this one raises."""

    def give_up() -> None:  # a device that hangs takes no signal
        findings.add(f"  no end after {PART_SECONDS:.0f} s", is_fine=False)
        print(findings, flush=True)
        os._exit(1)

    warnings = _Warnings(findings.lines)
    watchdog = threading.Timer(PART_SECONDS, give_up)
    started = time.monotonic()
    findings.add(f"{name}:")
    log.addHandler(warnings)
    watchdog.start()
    try:
        with activity(f"Checking the part {name}"):
            yield
    except Exception as error:
        traceback.print_exc()
        findings.add(f"  {first_line(error)}", is_fine=False)
    finally:
        watchdog.cancel()
        log.removeHandler(warnings)
    findings.add(f"  took {time.monotonic() - started:.0f} s")


class _Warnings(logging.Handler):
    def __init__(self, lines: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.lines = lines

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(f"  warning: {record.getMessage()}")


def _step(name: str) -> RandomStep:
    if _is_cpu():
        return RandomStep({**SIZES[name], **TINY}, Workload(6, 8), cap=12, problems=1)
    return RandomStep(SIZES[name], Workload(MEDIAN_LENGTHS[name]), CAPS[name], problems=16)


def _label(name: str) -> str:
    return "a tiny model" if _is_cpu() else f"random weights at the sizes of {name}"


def _is_cpu() -> bool:
    return jax.default_backend() == "cpu"
