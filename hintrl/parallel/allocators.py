"""Settings of the devices' allocators. They take effect only if they are made before JAX first looks for devices."""

import os

GPU_SHARE = "0.92"  # JAX would take 75% of a card. The rest is for NCCL, cuDNN and the compiled programs
SHARE_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")  # JAX refuses to have both


def claim_gpu_memory() -> None:
    if not any(name in os.environ for name in SHARE_VARIABLES):
        os.environ[SHARE_VARIABLES[0]] = GPU_SHARE
