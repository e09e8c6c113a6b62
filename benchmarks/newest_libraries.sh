#!/usr/bin/env bash
# Runs the tests on the newest libraries that install together. Arguments go to pytest.
#   PYTHON=python3.13 benchmarks/newest_libraries.sh
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHON="${PYTHON:-python3.13}" HINTRL_VENV="${HINTRL_VENV:-$PWD/.venv-newest}"
export HINTRL_CONSTRAINTS=/dev/null
source launch/install.sh test
python -c 'import hintrl.workdir.files as w; print(w.versions())'
exec pytest -n 2 --dist loadfile "$@"
