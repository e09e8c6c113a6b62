"""Has the TPU compiler confirm a plan's memory, in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from jax.experimental import topologies
from ml_collections import ConfigDict

from hintrl.config import with_overrides
from hintrl.errors import HintRLError
from hintrl.parallel.slices import SLICES, Slice
from hintrl.parallel.tpu_flags import WITHOUT_A_TPU
from hintrl.planning.absent import absent_run
from hintrl.planning.meshes import devices_here
from hintrl.planning.phases import compile_phase, phases
from hintrl.support.logs import show_logs


def compiled_bytes(config: ConfigDict, tpu: Slice, hlo: str) -> dict[str, float]:
    """Each program's own bytes, up to the first that does not fit."""
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch) / "plan.json"
        request = json.dumps({"config": config.to_dict(), "tpu": tpu.name, "hlo": hlo, "answer": str(answer)})
        environment = {**os.environ, **WITHOUT_A_TPU, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        status = subprocess.run([sys.executable, "-P", "-m", __name__], input=request, text=True, env=environment)
        if not answer.exists():
            raise HintRLError(f"The TPU compiler's process ended with status {status.returncode}.")
        result = json.loads(answer.read_text())
    if "error" in result:
        raise HintRLError(result["error"])
    return result


def _compile(config: ConfigDict, tpu: Slice, hlo: str) -> dict[str, float]:
    bounds = {"chips_per_host_bounds": (1, 1, 1)} if tpu.chips == 1 else {}
    devices = topologies.get_topology_desc(platform="tpu", topology_name=tpu.topology, **bounds).devices
    found = {}
    for phase in phases(absent_run(config, devices_here(devices), tpu.chip.memory)):
        found[phase.name], text = compile_phase(phase)
        if hlo:
            Path(hlo).mkdir(parents=True, exist_ok=True)
            Path(hlo, phase.file_name).write_text(text)
        if phase.resident + found[phase.name] > tpu.chip.memory:
            break
    return found


def main() -> None:
    show_logs()
    request = json.load(sys.stdin)
    try:
        config = with_overrides(ConfigDict(request["config"]), {})
        answer = json.dumps(_compile(config, SLICES[request["tpu"]], request["hlo"]))
    except HintRLError as error:
        answer = json.dumps({"error": str(error)})
    Path(request["answer"]).write_text(answer)


if __name__ == "__main__":
    main()
