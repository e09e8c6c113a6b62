#!/usr/bin/env bash
# Runs a hintrl command on every machine of a Slurm job, with one process for all of a machine's GPUs.
#   sbatch --nodes=2 --gpus-per-node=8 --time=24:00:00 launch/slurm.sh train --config=qwen2_5_7b_h100 --workdir=/shared/run
# Five minutes before the time limit, the run is told to save and stop. The same command resumes it.
# --exclusive alone does not give a job all the memory, and by default a requeued job overwrites its log.
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
: "${SLURM_JOB_NODELIST:?start this script with sbatch}"
first_machine="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export HINTRL_COORDINATOR="$first_machine:${HINTRL_PORT:-29400}"
export HINTRL_PROCESSES="$SLURM_JOB_NUM_NODES"
exec srun --cpu-bind=none bash -c 'HINTRL_PROCESS="$SLURM_PROCID" exec hintrl "$@"' hintrl "$@"
