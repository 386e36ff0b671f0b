#!/usr/bin/env bash
# sbatch accelerate_configs/train.sbatch my.yaml [key=value ...]
#
# Five minutes before the time limit, the workers save and stop and the job is requeued. So too on pre-emption,
# where Slurm has PreemptParameters=send_user_signal. The same command then resumes.
# `output_dir` and `data.cache_dir` must be on shared storage.
#
#SBATCH --job-name=finetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

NODES=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
MAIN_NODE=$(head -n 1 <<< "$NODES")
export NODES MAIN_NODE PORT=${PORT:-29500}

# The signal goes to a worker, which tells all the others. Sent to the launcher, it would leave them only 30 seconds.
# This node's workers are the launcher's children, and the launcher leaves its process id here.
LAUNCHER_FILE=$(mktemp "$PWD/.launcher.XXXXXX")
export LAUNCHER_FILE
stop_workers() {
    stopping=true
    pkill -USR1 -P "$(cat "$LAUNCHER_FILE")"
}
stopping=false
trap stop_workers USR1

# shellcheck disable=SC2016  # each node expands these for itself
srun --kill-on-bad-exit=1 bash -c '
    ((SLURM_NODEID == 0)) && echo $$ > "$LAUNCHER_FILE"
    # Small messages travel over gloo, which would listen where the host name points: often at loopback.
    # It gets the interface that reaches another node.
    peer=$(sed "$((SLURM_NODEID + 1))d" <<< "$NODES" | head -n 1)
    if [[ -n $peer && -z ${GLOO_SOCKET_IFNAME:-} ]]; then
        address=$(getent ahostsv4 "$peer" | head -n 1 | cut -d " " -f 1)
        interface=$(PATH=$PATH:/usr/sbin:/sbin ip -o route get "$address" | sed -n "s/.* dev \([^ ]*\).*/\1/p")
        if [[ -n $interface ]]; then
            export GLOO_SOCKET_IFNAME=$interface
        else
            echo "Found no route to $peer. If the ranks cannot connect, set GLOO_SOCKET_IFNAME." >&2
        fi
    fi
    exec accelerate launch --config_file accelerate_configs/multi_node.yaml \
        --num_machines "$SLURM_JOB_NUM_NODES" --machine_rank "$SLURM_NODEID" \
        --num_processes $((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE)) \
        --parallelism_config_dp_shard_size "$SLURM_GPUS_ON_NODE" \
        --main_process_ip "$MAIN_NODE" --main_process_port "$PORT" \
        -m finetune.train --recipe "$@"' finetune "$@" &
step=$!

# A trapped signal ends `wait` early, so wait again until the step is really over.
wait $step; status=$?
while kill -0 $step 2> /dev/null; do wait $step; status=$?; done
rm -f "$LAUNCHER_FILE"

if $stopping && ((status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
