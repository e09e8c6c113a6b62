import os
import platform
import subprocess
import sys

import pytest

# The program has a temporary of 128 MiB, which is 32,768 pages, or 64 huge ones.
FAULTS_OF_A_LATER_CALL = """
import resource
import jax
from hintrl.parallel import hosts

hosts.start()
program = jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda i, y: y.at[i].add(y[i + 1]), x + jax.numpy.zeros(2**25))[0])
faults = []
for _ in range(5):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    program(1.0).block_until_ready()
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(program.lower(1.0).compile().memory_analysis().temp_size_in_bytes, min(faults))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_a_programs_temporaries_are_not_faulted_in_again():
    variables = {**os.environ, "JAX_NUM_CPU_DEVICES": "1"}
    said = subprocess.check_output([sys.executable, "-c", FAULTS_OF_A_LATER_CALL], env=variables)
    temporary_bytes, faults = map(int, said.split())
    assert temporary_bytes >= 2**27
    assert faults < 32
