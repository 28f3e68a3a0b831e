#!/bin/bash
# Runs a trainer on a GPU node, fed by workers on CPU nodes:
#
#     sbatch deploy/slurm/train.sbatch python train.py
#
# The trainer reads with dataset.distribute(SlurmClusterResolver()). The job's status is the trainer's.
#
# Group 0 is the trainer. The dispatcher runs beside it.
#SBATCH --job-name=train --nodes=1 --ntasks=1 --cpus-per-task=8 --gres=gpu:1
#SBATCH hetjob
# Group 1 is the workers: one for each task, with an executor for each CPU.
#SBATCH --ntasks=4 --cpus-per-task=16

set -euo pipefail
if [ $# = 0 ]; then
    echo "usage: sbatch train.sbatch COMMAND [ARGUMENT...], such as: sbatch train.sbatch python train.py" >&2
    exit 2
fi
python=${PYTHON:-python}
trainer_cpus=${SLURM_CPUS_PER_TASK_HET_GROUP_0:?start this script with sbatch, with --cpus-per-task in both groups}
worker_cpus=${SLURM_CPUS_PER_TASK_HET_GROUP_1:?start this script with sbatch, with --cpus-per-task in both groups}

# Steps inherit the token. On a command line, every user of a node could read it.
if [ -z "${DATASERVICE_TOKEN:-}${DATASERVICE_TOKEN_FILE:-}" ]; then
    DATASERVICE_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    export DATASERVICE_TOKEN
fi

address=$("$python" -c '
from dataservice.cluster import SlurmClusterResolver
print(SlurmClusterResolver().cluster_spec().task_address("dispatcher", 0))')

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT

"$python" -m dataservice.dispatcher --host 0.0.0.0 --port "${address##*:}" &

# The other workers go on when one of them dies.
srun --het-group=1 --job-name=workers --export=ALL --cpus-per-task="$worker_cpus" \
    --no-kill --kill-on-bad-exit=0 --wait=0 \
    "$python" -m dataservice.worker --host 0.0.0.0 --dispatcher "$address" --executors "$worker_cpus" &

srun --het-group=0 --job-name=trainer --export=ALL --cpus-per-task="$trainer_cpus" --kill-on-bad-exit=1 "$@" &
trainer=$!

status=0
wait -n || status=$?
if kill -0 "$trainer" 2>/dev/null; then
    echo "the dispatcher or the last worker ended with status $status, so the trainer is stopped" >&2
    exit 1
fi
exit "$status"
