"""Start-up in a Slurm allocation of three nodes, beside `srun torchrun`. Needs root.

source scripts/env.sh; PYTHONPATH=tests python tests/bench/slurm.py
"""

import os
import shutil
import sys

from timing import medians

from slurm_lab import Slurm

REPEATS = 5
RANKS = ["--nproc-per-node", "2", "--no-python", "true"]


def compare():
    meeting = ["--nnodes", "3", "--rdzv-backend", "c10d", "--rdzv-endpoint", "n1:29400"]
    commands = {
        "srun torchrun": ["srun", "torchrun", *meeting, *RANKS],
        "ddlaunch": ["ddlaunch", *RANKS],
        "srun ddlaunch": ["srun", "ddlaunch", *RANKS],
        "srun true, the floor": ["srun", "true"],
    }
    times = medians(list(commands.values()), REPEATS)
    for name, seconds in zip(commands, times, strict=True):
        print(f"{name:22} {seconds:7.3f} s {times[0] / seconds:6.1f}x")


def main():
    with Slurm() as slurm:
        shutil.rmtree(slurm.dir / "bin")  # no stand-in nvidia-smi, which torchrun would not run
        inside = [sys.executable, os.path.abspath(__file__)]
        env = {"PYTHONPATH": os.path.abspath(os.environ["PYTHONPATH"])}
        result = slurm.run("salloc", "-Q", "-N3", "--exclusive", *inside, env=env, timeout=None)
        print(result.stdout, end="")


if __name__ == "__main__":
    compare() if "SLURM_JOB_ID" in os.environ else main()
