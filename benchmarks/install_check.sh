#!/usr/bin/env bash
# Installs the committed tree outside the checkout, from a wheel and from a git URL, and runs the demo with each.
#   benchmarks/install_check.sh python3.11 python3.12
# The warmed-up model is shared between the runs. STEPS shortens them.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$root" source

for python in "$@"; do
  rm -rf venv wheels run-*
  "$python" -m venv venv
  venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source
  for origin in wheels/hintrl-*.whl "git+file://$root"; do
    venv/bin/pip uninstall --quiet --yes hintrl 2>/dev/null
    venv/bin/pip install --quiet --no-compile "$origin"
    echo "== $("$python" --version), $origin"
    venv/bin/hintrl train --config=demo:hint --workdir="run-${origin:0:3}" --config.steps="${STEPS:-300}" 2>log ||
      { cat log; exit 1; }
  done
done
