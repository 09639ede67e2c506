#!/usr/bin/env bash
# Runs a recipe on every node of a SLURM job, and requeues the job until the run has finished:
#
#   sbatch accelerate_configs/slurm.sh ACCELERATE_CONFIG RUN_FOLDER RECIPE [FLAGS...]
#
# Flags given to sbatch override these:
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if (($# < 3)); then
    echo "usage: sbatch slurm.sh ACCELERATE_CONFIG RUN_FOLDER RECIPE [FLAGS...]" >&2
    exit 2
fi
config=$1 run=$2
shift 2

nodes=$SLURM_JOB_NUM_NODES
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
options=(
    --config_file "$config"
    --num_machines "$nodes"
    --num_processes $((nodes * ${SLURM_GPUS_ON_NODE:-1}))
    --main_process_ip "${hosts%%$'\n'*}"
    --main_process_port $((20000 + SLURM_JOB_ID % 10000))
)
if grep -Eq '^ *parallelism_config_dp_replicate_size: *([2-9]|[1-9][0-9]+)' "$config"; then
    options+=(--parallelism_config_dp_replicate_size "$nodes")
fi

# Each node's own shell fills in its rank.
srun --nodes="$nodes" --ntasks-per-node=1 --kill-on-bad-exit=1 \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    "${options[@]}" "$@" --output_dir "$run" &
job=$!

# SIGUSR1 comes five minutes before the time is up. It would kill the launcher, so the run is asked through its
# folder. A run that is not live yet has nothing to save.
out_of_time=false
trap 'out_of_time=true; toolkit stop "$run" || kill "$job"' USR1

status=0
wait "$job" || status=$?
if $out_of_time; then
    wait "$job" || true  # The signal ended the first wait.
    scontrol requeue "$SLURM_JOB_ID"
    exit 0
fi
exit "$status"
