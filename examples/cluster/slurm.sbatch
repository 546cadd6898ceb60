#!/bin/bash
# One search on all nodes of a job. It requeues itself until the search is finished.
#
#   sbatch examples/cluster/slurm.sbatch --space lr_sweep --trials 200
#
# Submit from a shared folder, with the environment active that has tune_harness. Keep the arguments as they are
# between jobs: the same command continues the search.
#
#SBATCH --job-name=tune-harness
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A token for this job alone. It reaches the nodes in the environment, and is never written to a file.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_TMPDIR=/tmp/ray-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}

# Ray would count all of a node's cores, and other jobs may hold its usual ports.
head=$SLURMD_NODENAME
port=$((20000 + SLURM_JOB_ID % 10000))
address=$(scontrol show node "$head" | grep -oP 'NodeAddr=\K\S+'):$port
node=(ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}"
    --min-worker-port=0 --max-worker-port=0)
step=(srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0)

warned=false
trap 'warned=true; kill -USR1 "${driver:-}" 2>/dev/null || true' USR1
# Preemption and scancel. Slurm itself requeues a preempted job.
trap 'kill -TERM "${driver:-}" 2>/dev/null || exit 143' TERM

"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" "${node[@]}" --head --port="$port" --include-dashboard=false &
head_step=$!
until ray health-check --address="$address" 2>/dev/null; do
    kill -0 "$head_step"
    sleep 2
done
if ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$head" "${node[@]}" --address="$address" &
fi

code=138
if ! $warned; then
    python -m tune_harness "$@" --address "$address" &
    driver=$!
    # A trapped signal ends `wait` early.
    while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done
    code=0
    wait "$driver" || code=$?
fi

if $warned && ((code > 128)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
