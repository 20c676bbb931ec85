"""Start-up in a Slurm allocation of three nodes, beside `srun torchrun`. Needs root."""

import os
import shutil
import sys

from timing import medians, report

from slurm_lab import Slurm

REPEATS = 3
RANKS = ["--nproc-per-node", "2", "--no-python", "true"]


def compare():
    meeting = ["--nnodes", "3", "--rdzv-backend", "c10d", "--rdzv-endpoint", "n1:29400"]
    commands = [
        ["srun", "torchrun", *meeting, *RANKS],
        ["ddlaunch", *RANKS],
        ["srun", "ddlaunch", *RANKS],
        ["srun", "true"],
    ]
    peer, alone, under_srun, floor = medians(commands, REPEATS)
    report("`ddlaunch` on 3 Slurm nodes", alone, "`srun torchrun`", peer, "s", target=8)
    report("`srun ddlaunch` on 3 Slurm nodes", under_srun, "`srun torchrun`", peer, "s", target=8)
    print(f"  srun true, with no launcher inside: {floor:.3f} s")


def main():
    with Slurm() as slurm:
        shutil.rmtree(slurm.dir / "bin")  # no stand-in nvidia-smi, which torchrun would not run
        inside = [sys.executable, os.path.abspath(__file__)]
        env = {
            "PYTHONPATH": os.path.abspath(os.environ["PYTHONPATH"]),
            "DD_BENCH_ROWS": os.environ.get("DD_BENCH_ROWS", ""),
        }
        result = slurm.run("salloc", "-Q", "-N3", "--exclusive", *inside, env=env, timeout=None)
        print(result.stdout, end="")


if __name__ == "__main__":
    compare() if "SLURM_JOB_ID" in os.environ else main()
