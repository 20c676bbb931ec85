#!/bin/sh
# sbatch examples/train.sbatch --model meta-llama/Meta-Llama-3-8B --data chats.jsonl --out run1
#
# Runs 16 ranks. After a preemption, and two minutes before the time limit, they save, and the job
# requeues itself and resumes. For your own script, write: ddlaunch --save-before 2m train.py
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=8
#SBATCH --time=4:00:00
#SBATCH --requeue

exec ddlaunch --max-restarts 3 ddtrain "$@"
