"""The TPU compiler's flags with which MaxText overlaps communication and matmuls.

A flag that libtpu does not know can abort the process, so each is tried in a child first.
"""

import functools
import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence

from hintrl.support.logs import log

VARIABLE = "LIBTPU_INIT_ARGS"
FLAGS = (
    "--xla_tpu_enable_data_parallel_all_reduce_opt",
    "--xla_tpu_data_parallel_opt_different_sized_ops",
    "--xla_tpu_enable_async_collective_fusion",
    "--xla_tpu_enable_async_collective_fusion_fuse_all_gather",
    "--xla_tpu_enable_async_collective_fusion_multiple_steps",
    "--xla_tpu_overlap_compute_collective_tc",
    "--xla_enable_async_all_gather",
)
# A child's compiler must not look for a cloud, or take a real TPU from the process that has it.
WITHOUT_A_TPU = {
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
TRIAL = """
import jax
from jax.experimental import topologies

device = topologies.get_topology_desc(platform="tpu", topology_name="v5e:2x2").devices[0]
x = jax.ShapeDtypeStruct((8, 128), "float32", sharding=jax.sharding.SingleDeviceSharding(device))
jax.jit(jax.numpy.negative).lower(x).compile()
"""
TRIAL_SECONDS = 60


@functools.cache
def set_compiler_flags() -> None:
    """Adds those that work here to the user's own. They take effect only before JAX first looks for devices."""
    platforms = os.environ.get("JAX_PLATFORMS") or "tpu"
    if "tpu" not in platforms or not importlib.util.find_spec("libtpu"):
        return
    own = os.environ.get(VARIABLE, "")
    named = {word.partition("=")[0].replace("--no", "--", 1) for word in own.split()}
    wanted = [f"{flag}=true" for flag in FLAGS if flag not in named]
    accepted = _accepted(wanted)
    if accepted != wanted:
        refused = [flag for flag in wanted if flag not in accepted]
        log.warning("These flags failed their trial with this libtpu, and are not set: %s", " ".join(refused))
    os.environ[VARIABLE] = " ".join([*accepted, own]).strip()


def _accepted(flags: list[str]) -> list[str]:
    if not flags or _compiles_with(flags):
        return flags
    if not _compiles_with([]):  # the trial itself does not work here, so it says nothing of any flag
        return []
    return [flag for flag in flags if _compiles_with([flag])]


def _compiles_with(flags: Sequence[str]) -> bool:
    environment = {**os.environ, **WITHOUT_A_TPU, VARIABLE: " ".join(flags)}
    command = [sys.executable, "-P", "-c", TRIAL]
    try:
        return subprocess.run(command, env=environment, capture_output=True, timeout=TRIAL_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False
