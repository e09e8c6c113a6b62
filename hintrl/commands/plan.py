"""`hintrl plan`"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from ml_collections import ConfigDict
from tabulate import tabulate

from hintrl.checks import check_config
from hintrl.commands.flags import Flag, Hardware, Overrides, Price, Recipe
from hintrl.commands.probe import Probe
from hintrl.config import resolve_config, with_overrides
from hintrl.errors import HintRLError, first_line, how_to_install
from hintrl.methods.requests import Method
from hintrl.parallel.compiler_flags import COMPILERS
from hintrl.parallel.layout import MeshShape
from hintrl.parallel.slices import GIB, SLICES, Slice, find_slice
from hintrl.planning import memory
from hintrl.planning.absent import absent_run, run_on
from hintrl.planning.compiler import compiled_for
from hintrl.planning.duration import Duration, duration, workload_of
from hintrl.planning.meshes import WANTED_FREE, devices_here
from hintrl.planning.phases import Compiled, RunShapes, lower_phase, phases
from hintrl.planning.rates import ON_CPU, Rates, peak_here, rates_of
from hintrl.support import storage
from hintrl.support.logs import log, show_logs
from hintrl.support.outputs import Outputs

THIS_CPU = "cpu"
MOST_TRIES = 4


@dataclass(frozen=True)
class Plan:
    """What `plan` returns. Printed, it is the table and the times. Sizes are bytes on one chip."""

    hardware: str
    mesh: dict[str, int]  # the update's
    capacity: float
    phases: list[dict[str, Any]]  # name, resident, program, and whether that is `estimated` or the compiler's
    advice: str = ""
    duration: Duration | None = None  # None if it does not fit
    decode_mesh: dict[str, int] = field(kw_only=True)

    @property
    def peak(self) -> float:
        return max(phase["resident"] + phase["program"] for phase in self.phases)

    @property
    def free_share(self) -> float:
        return 1 - self.peak / self.capacity

    @property
    def fits(self) -> bool:
        return self.free_share >= 0

    @property
    def has_failed(self) -> bool:
        return not self.fits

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
        table += f"\nThe update has the mesh {MeshShape(**self.mesh)}, and decoding {MeshShape(**self.decode_mesh)}."
        where = f"{self.hardware} ({cell(self.capacity)} GiB a chip)"
        it = "By estimate, it" if all(phase["estimated"] for phase in self.phases) else "It"
        if not self.fits:
            return f"{table}\n{it} does not fit on {where}.\n{self.advice}"
        tight = " That is tight: a real run loses some to fragmentation." if self.free_share < WANTED_FREE else ""
        return f"{table}\n{it} fits on {where}, with {self.free_share:.0%} free.{tight}\n\n{self.duration}"


def plan(
    config: Recipe,
    hardware: Hardware = "",
    overrides: Overrides = None,
    hlo: Annotated[storage.Name, Flag("write the lowered or compiled programs there, as text", "DIR")] = "",
    price: Price = None,
    like: Annotated[storage.Name | Probe, Flag("take lengths, turns and collapse from this run", "WORKDIR")] = "",
    median_length: Annotated[float | None, Flag("of a response", "TOKENS")] = None,
    prompt_length: Annotated[int | None, Flag("of a question with its chat template", "TOKENS")] = None,
    collapsed: Annotated[float | None, Flag("of groups; by default 0.3", "SHARE")] = None,
    method: str | Method = "",
    turns: Annotated[float | None, Flag("of an episode, on average; by default 3", "N")] = None,
    result_length: Annotated[int | None, Flag("between two turns; by default 50", "TOKENS")] = None,
) -> Plan:
    """The memory and time of a job on TPUs, GPUs or this CPU. It needs neither that hardware nor any weights.

    Where the hardware's compiler is installed, it confirms the memory. `like` may also be what `probe` returned.
    """
    show_logs()
    config = resolve_config(config, overrides, method)
    check_config(config, required="model.path")
    if price is not None and not 0 <= price < math.inf:
        raise HintRLError(f"--price must be finite and not negative. It is {price}.")
    seen = like.workload if isinstance(like, Probe) else like
    lengths = {"median_length": median_length, "prompt_length": prompt_length, "result_length": result_length}
    workload = workload_of(config, seen, collapsed=collapsed, turns=turns, **lengths)
    name = hardware or config.tpu
    one = None if name == THIS_CPU else find_slice(name)
    if hlo and not one:
        raise HintRLError("--hlo needs a TPU slice or some GPUs.")
    if hlo and one and one.chip.platform == "gpu" and not COMPILERS["gpu"].is_installed:
        raise HintRLError(f"--hlo needs JAX's CUDA plug-in for GPUs. {how_to_install('gpu-compiler')}")

    if one:
        run = run_on(config, one)
        programs = _written(config, run, one, storage.locate(hlo)) if hlo else _compiled(config, run, one)
        found = _plan_of(run, one.name, one.chip.memory, programs)
        rates = rates_of(one)
    else:
        run = absent_run(config, devices_here(), memory.capacity_here())
        found = _plan_of(run, THIS_CPU, memory.capacity_here(), {})
        rates = Rates(peak_here(run.rule.policy.model), ON_CPU)
    if not found.fits:
        return replace(found, advice=_advise(config, one) if one else "Try --config.lora.rank=16, or a smaller model.")
    return replace(found, duration=duration(config, run, workload, rates, price))


def _written(config: ConfigDict, run: RunShapes, hardware: Slice, folder: storage.Path) -> dict[str, Compiled]:
    """What `_compiled` gives. It also writes each program to `folder`: a TPU's as StableHLO, if it is not compiled."""
    outputs = Outputs(folder / ".written.json", "Move it away, or choose another folder for --hlo.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HintRLError(f"Cannot write to {folder} ({first_line(error)}).") from error
    outputs.check(folder / phase.file_name for phase in phases(run))
    programs = _compiled(config, run, hardware)
    texts = {}
    for phase in phases(run):
        if phase.name in programs and programs[phase.name].text:
            texts[folder / phase.file_name] = programs[phase.name].text
        elif hardware.chip.platform == "tpu":
            texts[folder / phase.file_name] = lower_phase(phase, run.rule.policy.model.layout.mesh)
        else:
            log.warning("The %s program is not written, since the job runs out of memory before it.", phase.name)
    outputs.write(texts)
    return programs


def _compiled(config: ConfigDict, run: RunShapes, hardware: Slice) -> dict[str, Compiled]:
    """The programs by name. There are none without the compiler, or if what stays resident is too much already."""
    may_fit = max(phase.resident for phase in phases(run)) <= hardware.chip.memory
    return compiled_for(config, hardware) if may_fit and COMPILERS[hardware.chip.platform].is_installed else {}


def _plan_of(run: RunShapes, name: str, capacity: float, programs: Mapping[str, Compiled]) -> Plan:
    rows = []
    for phase in phases(run):
        compiled = programs.get(phase.name)
        own_bytes = compiled.own_bytes if compiled else phase.estimate
        rows.append({"name": phase.name, "resident": phase.resident, "program": own_bytes, "estimated": not compiled})
    layout = run.rule.policy.model.layout
    return Plan(name, layout.shape._asdict(), capacity, rows, decode_mesh=layout.for_decoding().shape._asdict())


def _advise(config: ConfigDict, tpu: Slice) -> str:
    tries = 0
    for changes, other in _candidates(config, tpu):
        changed = with_overrides(config, changes)
        run = run_on(changed, other)
        if _plan_of(run, other.name, other.chip.memory, {}).free_share < WANTED_FREE:
            continue
        settings = [f"--config.{key}={value}" for key, value in changes.items()]
        flags = " ".join([f"--hardware={other.name}", *settings])
        log.info("It does not fit on %s. Trying %s", tpu.name, flags)
        tried = _plan_of(run, other.name, other.chip.memory, _compiled(changed, run, other))
        if tried.fits:
            return f"This does, with {tried.free_share:.0%} free: {flags}"
        tries += 1
        if tries == MOST_TRIES:
            break
    return "Nor does any setting that was tried. Lower rollout.max_new_tokens, or take a larger chip."


def _candidates(config: ConfigDict, tpu: Slice) -> Iterator[tuple[dict[str, Any], Slice]]:
    """First what leaves the experiment as it is, then LoRA, then larger slices."""
    lean = {"model.remat": True, "model.remat_policy": "nothing", "model.dtype": "bfloat16", "rollout.pool_tokens": 0}
    lean |= {"optim.buffer_tokens": config.prompt.max_tokens + config.rollout.max_new_tokens, "optim.logit_chunk": 256}
    lean = {key: value for key, value in lean.items() if config[key] != value}
    if lean:
        yield lean, tpu
    if not config.lora.rank:
        yield {**lean, "lora.rank": 16}, tpu
    automatic = {f"mesh.{key}": 0 for key, value in config.mesh.items() if value}
    if automatic:
        yield automatic, tpu
    alike = [s for s in SLICES.values() if s.chip.platform == tpu.chip.platform]
    larger = [s for s in alike if s.chips * s.chip.memory > tpu.chips * tpu.chip.memory]
    for other in sorted(larger, key=lambda s: (s.name != config.tpu, s.chip != tpu.chip, s.chip.memory, s.chips)):
        yield automatic, other
