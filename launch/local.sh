#!/usr/bin/env bash
# Runs a hintrl command on this machine, installing first if need be:
#   launch/local.sh train --config=demo:hint_joined --workdir=runs/demo
set -euo pipefail
source "$(dirname "$0")/install.sh" report
exec hintrl "$@"
