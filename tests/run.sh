#!/usr/bin/env bash
# Installs what the tests need and runs them. Arguments go to pytest; --quick leaves out the slow tests,
# and --long runs the longest in their place.
set -euo pipefail
cd "$(dirname "$0")/.."
source launch/install.sh test
# The TPU compiler is built for x86-64 Linux only, and not every index has it. Without it, its tests are skipped.
if [ ! -e "$venv/.tried-tpu" ]; then
  uv pip install --quiet --python "$venv/bin/python" --constraint "$constraints" --editable "$root[tpu]" \
    2> "$venv/.tried-tpu" ||
    echo "The TPU compiler did not install; $venv/.tried-tpu says why. Delete that file to try again." >&2
fi
# JAX's CUDA plug-in compiles for GPUs without one. It is kept apart, since JAX would look for a card at every start.
plugin="jax-cuda12-plugin==$(python -c 'from importlib.metadata import version; print(version("jaxlib"))')"
if [ ! -e "$venv/.tried-$plugin" ]; then
  uv pip install --quiet --python "$venv/bin/python" --target "$venv/gpu-compiler" "$plugin" nvidia-cuda-nvcc-cu12 \
    2> "$venv/.tried-$plugin" ||
    echo "The GPU compiler did not install; $venv/.tried-$plugin says why. Delete that file to try again." >&2
fi
# Many tests start a process, which without bytecode would compile JAX's and transformers' sources again.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX="$root/.pytest_cache/bytecode"
exec pytest -n 2 --dist worksteal "$@"
