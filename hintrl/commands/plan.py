"""`hintrl plan`"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from tabulate import tabulate

from hintrl.config.checks import check_config, warn_of_retired_keys
from hintrl.config.loading import resolve_config
from hintrl.errors import HintRLError
from hintrl.slices import GIB, find_slice

# The compiler must not look for a cloud, or take a real TPU from the process that has it.
NO_TPU = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-16",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "HINTRL_COORDINATOR": "",
}


@dataclass(frozen=True)
class Plan:
    """What `plan` returns. Printed, it is the table. Sizes are bytes on one chip."""

    tpu: str
    mesh: dict[str, int]
    capacity: float
    phases: list[dict[str, Any]]  # name, resident, program (None if not compiled)
    advice: str = ""

    @property
    def peak(self) -> float:
        return max(phase["resident"] + (phase["program"] or 0) for phase in self.phases)

    @property
    def free_share(self) -> float:
        return 1 - self.peak / self.capacity

    @property
    def fits(self) -> bool:
        return self.free_share >= 0

    def __str__(self) -> str:
        def cell(size: float | None) -> str:
            return "not compiled" if size is None else "too much" if size == float("inf") else f"{size / GIB:.2f}"

        rows = [
            [p["name"], *map(cell, (p["resident"], p["program"], p["resident"] + (p["program"] or 0)))]
            for p in self.phases
        ]
        table = tabulate(rows, ["GiB a chip", "resident", "program", "total"], disable_numparse=True)
        where = f"{self.tpu} (fsdp {self.mesh['fsdp']}, tensor {self.mesh['tensor']}; {cell(self.capacity)} GiB a chip)"
        if self.fits:
            tight = " That is tight: a real run loses some to fragmentation." if self.free_share < 0.1 else ""
            return f"{table}\nIt fits on {where}, with {self.free_share:.0%} free.{tight}"
        return f"{table}\nIt does not fit on {where}.\n{self.advice}"


def plan(
    config: str | ConfigDict,
    tpu: str = "",
    overrides: Mapping[str, Any] | None = None,
    hlo: str | os.PathLike[str] = "",
) -> Plan:
    """Compiles the job for the slice `tpu` (by default the recipe's), with no weights and no TPU.

    `hlo` is a folder for the compiled programs' text.
    """
    config = resolve_config(config, overrides)
    check_config(config, required="model.path")
    warn_of_retired_keys(config)
    name = find_slice(tpu or config.tpu).name
    if not importlib.util.find_spec("libtpu"):
        raise HintRLError("Planning needs the TPU compiler, which runs on Linux: pip install 'hintrl[tpu]'")
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch) / "plan.json"
        request = json.dumps({"config": config.to_dict(), "tpu": name, "hlo": os.fspath(hlo), "answer": str(answer)})
        environment = {**os.environ, **NO_TPU, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        command = [sys.executable, "-P", "-m", "hintrl.commands.plan_worker"]
        status = subprocess.run(command, input=request, text=True, env=environment).returncode
        if not answer.exists():
            raise HintRLError(f"The TPU compiler's process ended with status {status}.")
        result = json.loads(answer.read_text())
    if "error" in result:
        raise HintRLError(result["error"])
    return Plan(**result)
