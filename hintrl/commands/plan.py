"""`hintrl plan`"""

import importlib.util
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from tabulate import tabulate

from hintrl.assembly import memory
from hintrl.assembly.checks import check_config, warn_of_retired_keys
from hintrl.assembly.loading import resolve_config, with_overrides
from hintrl.assembly.phases import RunShapes, lower_phase, phases
from hintrl.assembly.teachers import has_local_teacher
from hintrl.commands.probe import Probe
from hintrl.errors import HintRLError, first_line
from hintrl.interface.method import Method
from hintrl.parallel.layout import absent_layout, make_layout
from hintrl.parallel.slices import GIB, SLICES, Slice, find_slice
from hintrl.planning import timing
from hintrl.planning.absent import absent_run
from hintrl.planning.compiler import compiled_bytes
from hintrl.planning.duration import Duration, duration, workload_of
from hintrl.support.logs import log, show_logs

THIS_CPU = "cpu"
MOST_TRIES = 4
WANTED_FREE = 0.1


@dataclass(frozen=True)
class Plan:
    """What `plan` returns. Printed, it is the table and the times. Sizes are bytes on one chip."""

    tpu: str
    mesh: dict[str, int]
    capacity: float
    phases: list[dict[str, Any]]  # name, resident, program, and whether that is `estimated` or the compiler's
    advice: str = ""
    duration: Duration | None = None  # None if it does not fit

    @property
    def peak(self) -> float:
        return max(phase["resident"] + phase["program"] for phase in self.phases)

    @property
    def free_share(self) -> float:
        return 1 - self.peak / self.capacity

    @property
    def fits(self) -> bool:
        return self.free_share >= 0

    def __str__(self) -> str:
        def cell(size: float) -> str:
            return "too much" if size == math.inf else f"{size / GIB:.2f}"

        rows = [
            [
                p["name"],
                *map(cell, (p["resident"], p["program"], p["resident"] + p["program"])),
                "an estimate" if p["estimated"] else "compiled",
            ]
            for p in self.phases
        ]
        table = tabulate(rows, ["GiB a chip", "resident", "program", "total", ""], disable_numparse=True)
        where = f"{self.tpu} (fsdp {self.mesh['fsdp']}, tensor {self.mesh['tensor']}; {cell(self.capacity)} GiB a chip)"
        it = "By estimate, it" if all(phase["estimated"] for phase in self.phases) else "It"
        if not self.fits:
            return f"{table}\n{it} does not fit on {where}.\n{self.advice}"
        tight = " That is tight: a real run loses some to fragmentation." if self.free_share < WANTED_FREE else ""
        return f"{table}\n{it} fits on {where}, with {self.free_share:.0%} free.{tight}\n\n{self.duration}"


def plan(
    config: str | ConfigDict,
    tpu: str = "",
    overrides: Mapping[str, Any] | None = None,
    hlo: str | os.PathLike[str] = "",
    price: float | None = None,
    like: str | os.PathLike[str] | Probe = "",
    median_length: float | None = None,
    prompt_length: int | None = None,
    collapsed: float | None = None,
    method: str | Method = "",
) -> Plan:
    """Memory and time of the job on the slice `tpu` (by default the recipe's), or on "cpu". It needs no weights.

    Where the TPU compiler is installed, it confirms the memory. `hlo` is a folder for the programs' text: compiled if
    they can be, and else lowered. `price` is that of one chip-hour. Lengths and collapse are those of `like`, a workdir
    or a probe, unless they are given.
    """
    show_logs()
    config = resolve_config(config, overrides, method)
    check_config(config, required="model.path")
    warn_of_retired_keys(config)
    if price is not None and not 0 <= price < math.inf:
        raise HintRLError(f"--price must be finite and not negative. It is {price}.")
    seen = like.workload if isinstance(like, Probe) else like
    workload = workload_of(config, seen, median_length=median_length, prompt_length=prompt_length, collapsed=collapsed)
    one = None if tpu == THIS_CPU else find_slice(tpu or config.tpu)
    if hlo and not one:
        raise HintRLError("--hlo needs a TPU slice.")
    if hlo and one:
        _write_lowered(run_on(config, one), Path(hlo))

    if one:
        run = run_on(config, one)
        found = _confirmed(config, one, os.fspath(hlo))
        rates = timing.Rates(one.chip.flops, one.chip.bandwidth)
        reached = timing.ON_TPU
    else:
        run = absent_run(config, make_layout(config.mesh.fsdp, config.mesh.tensor), memory.capacity_here())
        found = _estimate(run, THIS_CPU, memory.capacity_here())
        rates = timing.rates_here(run.rule.policy.model)
        reached = timing.ON_CPU
    if not found.fits:
        return replace(found, advice=_advise(config, one) if one else "Try --config.lora.rank=16, or a smaller model.")
    return replace(found, duration=duration(config, run, workload, rates, reached, price))


def run_on(config: ConfigDict, tpu: Slice) -> RunShapes:
    return absent_run(config, absent_layout(config.mesh.fsdp, config.mesh.tensor, tpu), tpu.chip.memory)


def _write_lowered(run: RunShapes, folder: Path) -> None:
    """Each program's StableHLO. Where the compiler is installed, its own text then replaces that."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HintRLError(f"Cannot write to {folder} ({first_line(error)}).") from error
    for phase in phases(run):
        (folder / phase.file_name).write_text(lower_phase(phase, run.rule.policy.model.layout.mesh))


def _has_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def _estimate(run: RunShapes, name: str, capacity: float) -> Plan:
    rows = [{"name": p.name, "resident": p.resident, "program": p.estimate, "estimated": True} for p in phases(run)]
    return Plan(name, dict(run.rule.policy.model.layout.mesh.shape), capacity, rows)


def _confirmed(config: ConfigDict, tpu: Slice, hlo: str = "") -> Plan:
    found = _estimate(run_on(config, tpu), tpu.name, tpu.chip.memory)
    if not _has_compiler() or max(phase["resident"] for phase in found.phases) > tpu.chip.memory:
        return found
    compiled = compiled_bytes(config, tpu, hlo)
    rows = [
        {**p, "program": compiled[p["name"]], "estimated": False} if p["name"] in compiled else p for p in found.phases
    ]
    return replace(found, phases=rows)


def _advise(config: ConfigDict, tpu: Slice) -> str:
    tries = 0
    for changes, other in _candidates(config, tpu):
        changed = with_overrides(config, changes)
        if _estimate(run_on(changed, other), other.name, other.chip.memory).free_share < WANTED_FREE:
            continue
        flags = " ".join([f"--tpu={other.name}", *(f"--config.{key}={value}" for key, value in changes.items())])
        log.info("It does not fit on %s. Trying %s", tpu.name, flags)
        if (tried := _confirmed(changed, other)).fits:
            return f"This does, with {tried.free_share:.0%} free: {flags}"
        if (tries := tries + 1) == MOST_TRIES:
            break
    return "Nor does any setting that was tried. Lower rollout.max_new_tokens, or raise mesh.tensor on a larger chip."


def _candidates(config: ConfigDict, tpu: Slice) -> Iterator[tuple[dict[str, Any], Slice]]:
    """First what leaves the experiment as it is, then LoRA, then larger slices."""
    lean = {"model.remat": True, "model.remat_policy": "nothing", "model.dtype": "bfloat16", "rollout.pool_tokens": 0}
    lean |= {"optim.buffer_tokens": config.prompt.max_tokens + config.rollout.max_new_tokens, "optim.logit_chunk": 256}
    lean = {key: value for key, value in lean.items() if config[key] != value}
    if lean:
        yield lean, tpu
    if not config.lora.rank:
        yield {**lean, "lora.rank": 16}, tpu
    whole_mesh = {"mesh.fsdp": 0} if config.mesh.fsdp else {}
    larger = [s for s in SLICES.values() if s.chips * s.chip.memory > tpu.chips * tpu.chip.memory]
    for other in sorted(larger, key=lambda s: (s.name != config.tpu, s.chip != tpu.chip, s.chip.memory, s.chips)):
        yield whole_mesh, other
        if has_local_teacher(config) and config.mesh.tensor < 8 <= other.chips:
            yield {**whole_mesh, "mesh.tensor": 8}, other
