#!/usr/bin/env bash
# Runs the tests of learning on five seeds, and then as a CPU that has only AVX2 would, with its own warm-up.
set -euo pipefail
cd "$(dirname "$0")/.."
learning=(-q --long -k "hints_teach_what or own_loop_learns or sft_learns")
for seed in 0 1 2 3 4; do
  HINTRL_TEST_SEED=$seed tests/run.sh "${learning[@]}"
done
HINTRL_TEST_ISA=AVX2 tests/run.sh "${learning[@]}"
