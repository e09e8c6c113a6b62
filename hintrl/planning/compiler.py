"""Has a TPU's or a GPU's compiler confirm a plan's memory, in a process of its own."""

import json
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from jax.experimental import topologies
from ml_collections import ConfigDict

from hintrl.config import with_overrides
from hintrl.errors import HintRLError
from hintrl.parallel.compiler_flags import COMPILERS, WITHOUT_DEVICES, flags_for
from hintrl.parallel.slices import Slice
from hintrl.planning.absent import absent_run
from hintrl.planning.absent_gpus import absent_gpus
from hintrl.planning.meshes import devices_here
from hintrl.planning.phases import Compiled, compile_each, phases
from hintrl.support.children import ChildFailed, call_in_child
from hintrl.support.logs import activity

QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2"}  # the CUDA plug-in would remark that there is no driver


def compiled_for(config: ConfigDict, hardware: Slice) -> dict[str, Compiled]:
    """Each phase's program, by its name, up to the first that does not fit."""
    compiler = COMPILERS[hardware.chip.platform]
    environment = {**WITHOUT_DEVICES, **QUIET, compiler.variable: flags_for(compiler)}
    try:
        with activity(f"Compiling for {hardware.name}"):
            return call_in_child(_compile, json.dumps(config.to_dict()), hardware, environment=environment)
    except ChildFailed as error:
        raise HintRLError(f"The compiler for {hardware.name} failed: {error}.") from error


def _compile(keys: str, hardware: Slice) -> dict[str, Compiled]:
    config = with_overrides(ConfigDict(json.loads(keys)), {})
    programs = {}
    with _absent_devices(hardware) as devices:
        run = absent_run(config, devices_here(devices), hardware.chip.memory)
        for phase, program in compile_each(list(phases(run))):
            programs[phase.name] = program
            if phase.resident + program.own_bytes > hardware.chip.memory:
                break
    return programs


def _absent_devices(hardware: Slice) -> AbstractContextManager[list[Any]]:
    if hardware.chip.platform == "gpu":
        return absent_gpus(hardware)
    bounds = {"chips_per_host_bounds": (1, 1, 1)} if hardware.chips == 1 else {}
    return nullcontext(topologies.get_topology_desc(platform="tpu", topology_name=hardware.topology, **bounds).devices)
