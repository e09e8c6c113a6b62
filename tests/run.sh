#!/usr/bin/env bash
# Installs what the tests need and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source launch/install.sh test
exec pytest -n 2 --dist loadfile "$@"
