#!/bin/bash
# One run on several nodes, over as many of Slurm's time limits as it takes:
#   sbatch examples/train.sbatch groupdiff train --preset tiny --data photos --out runs/a
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Ten minutes before the limit, Slurm signals this script. The ranks then save, and get nine minutes for it.
out_of_time=
trap 'out_of_time=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
# Without this, a node that joins after a restart never learns where the others meet.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# In Slurm 22.05 and 23.02, srun does not inherit the CPUs.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv-id "$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}" -m researchkit "$@" &
training=$!
wait "$training" # returns early if the signal comes
status=$?
if [ -n "$out_of_time" ]; then
    wait "$training"
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
