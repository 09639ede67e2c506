#!/usr/bin/env bash
# Runs a recipe on every node of a SLURM job, and requeues the job until the run has finished:
#
#   sbatch accelerate_configs/slurm.sh ACCELERATE_CONFIG RUN_FOLDER RECIPE [FLAGS...]
#
# Flags given to sbatch override these. --signal sets the lead: the seconds before the time limit at which the run is
# asked to stop. It must cover a step, an evaluation and two saves.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# SIGUSR1 would kill the launcher, so only this script gets it, and the run is asked through its folder.
out_of_time=false terminated=false
trap 'out_of_time=true' USR1
trap 'terminated=true' TERM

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

# Each node's own shell raises its limit of open files, and fills in its rank.
srun --nodes="$nodes" --ntasks-per-node=1 --kill-on-bad-exit=1 \
    bash -c 'ulimit -Sn hard; exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    "${options[@]}" "$@" --output_dir "$run" &
job=$!

is_running() { kill -0 "$job" 2>/dev/null; }
pause() { sleep 1 || true; }

# When the time is up, on the clock of $SECONDS. Nothing if SLURM does not say.
time_limit() {
    local end
    end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$SLURM_JOB_ID" --format %e 2>/dev/null) || true
    [[ $end =~ ^[0-9]+$ ]] || end=${SLURM_JOB_END_TIME:-}
    if [[ $end ]]; then echo $((SECONDS + end - $(date +%s))); fi
}

# The next launch may be on other nodes. Where it may not find the folder, the upload is the only copy.
folder_is_shared() {
    ((nodes > 1)) || [[ $(stat -f -c %T "$run" 2>/dev/null) =~ ^(nfs|lustre|gpfs|ceph|fhgfs|panfs|wekafs) ]]
}

ask_to_stop() {
    if folder_is_shared; then toolkit stop "$run" --requeue; else toolkit stop "$run"; fi
}

requeue() {
    trap '' TERM  # A requeue ends this script too.
    echo "slurm.sh: $1 Requeueing job $SLURM_JOB_ID."
    for _ in 1 2 3; do
        scontrol requeue "$SLURM_JOB_ID" && exit 0
        pause
    done
    echo "slurm.sh: the job could not be requeued. Submit the same command again to carry on." >&2
    exit 1
}

while is_running && ! $out_of_time && ! $terminated; do pause; done

limit='' asked=false
if $out_of_time; then
    limit=$(time_limit)
    # A short job would spend all its time in the lead, and be requeued for ever. It trains for the first half.
    while is_running && ! $terminated && ((SECONDS < ${limit:-0} / 2)); do pause; done
    if is_running && ! $terminated; then
        asked=true
        ask_to_stop || kill "$job" || true  # A run that is not live yet has nothing to save.
    fi
    # SLURM does not requeue a job that has timed out, so this does not wait for the limit.
    while is_running && ! $terminated; do
        if [[ $limit ]] && ((SECONDS > limit - 30)); then
            requeue "The time is up before the run has stopped. Give a longer lead, as in --signal=B:USR1@1800."
        fi
        pause
    done
fi

if $terminated; then
    # Well before the limit, it is scancel or a preemption, and SLURM decides what follows.
    if $asked && ((SECONDS > ${limit:-0} - 30)); then
        requeue "The job was ended before the run had stopped. Give a longer lead, as in --signal=B:USR1@1800."
    fi
    asked=false
fi

while is_running; do pause; done
status=0
wait "$job" || status=$?
if $asked && ! [[ $status == 0 && $(toolkit status "$run") =~ ^state\ +finished ]]; then
    requeue "The run has stopped for the time limit."
fi
exit "$status"
