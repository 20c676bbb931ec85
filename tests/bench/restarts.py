"""How surely and how fast a job comes back after a rank dies. Needs root."""

import argparse
import os
import re
import shutil
import signal
import statistics
import subprocess
import time

from timing import report

from harness import TESTS, Cluster, wait_until
from launching import Job, children_of

# An ordinary script, but for its first line, which tells when it began.
SCRIPT = """
import os, time; print("began", os.environ["TORCHELASTIC_RESTART_COUNT"], time.time())
import torch, torch.distributed as dist
dist.init_process_group("gloo")
while True:
    total = torch.ones(1)
    dist.all_reduce(total)
    print("sum", os.environ["TORCHELASTIC_RESTART_COUNT"], os.getpid(), total.item())
    time.sleep(1)
"""
SLEEPER = "import os, time; os.write(1, b'%d\\n' % os.getpid()); time.sleep(600)"
LOCAL_RESTARTS = 5
KILL_EVERY = 15


def restarts(cluster, count):
    (cluster.workdir / "train.py").write_text(SCRIPT)
    gaps = []
    with Job(
        cluster.workdir, "-w", "node[1-2]", "--max-restarts", count, "train.py", on=cluster
    ) as job:
        for attempt in range(count):
            pids = job.wait_for(rf"sum {attempt} (\d+) 2.0\n", 4)
            killed = time.time()
            os.kill(int(sorted(set(pids))[attempt % 2]), signal.SIGKILL)
            began = job.wait_for(rf"began {attempt + 1} (\S+)\n", 2)
            gaps.append(max(map(float, began)) - killed)
        job.wait_for(rf"sum {count} \d+ 2.0\n", 2)
    print(f"{count} of {count} restarts reached an all-reduce. From the kill to the new scripts'")
    print("first line, with the survivor's exit and Python's start: median", end=" ")
    print(f"{statistics.median(gaps):.3f} s, worst {max(gaps):.3f} s")


def seconds_to_restart(folder, launcher):
    """On one machine, where torchrun's restarts work too. To the new scripts' first line."""
    script = folder / "sleeper.py"
    script.write_text(SLEEPER)
    flags = f"--standalone --nproc-per-node 2 --max-restarts {LOCAL_RESTARTS}".split()
    gaps, killed = [], None
    with subprocess.Popen(
        [launcher, *flags, script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as job:
        for attempt in range(LOCAL_RESTARTS + 1):
            pids = [int(job.stdout.readline()) for _ in range(2)]
            gaps += [time.perf_counter() - killed] if attempt else []
            # Too long to count as a crash loop, and at no fixed phase of torchrun's polling.
            time.sleep(2.1 + attempt / 53)
            killed = time.perf_counter()
            os.kill(pids[0], signal.SIGKILL)
    return statistics.median(gaps)


def trainers(pid):
    found = []
    for child in children_of(pid):
        with open(f"/proc/{child}/comm") as name:
            found += [child] if name.read() == "ddtrain\n" else trainers(child)
    return found


def steps_kept(folder, launcher, duration, is_disturbed):
    out = folder / f"{launcher}-{is_disturbed}"
    command = f"""{shutil.which(launcher)} --standalone --nproc-per-node 2 --max-restarts 100
        --no-python ddtrain --model {os.environ["DD_MODEL"]} --batch 4 --steps 100000 --out {out}"""
    data = ["--data", TESTS.parent / "examples/ddlaunch.jsonl"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command.split(), *data], **quiet) as job:
        wait_until(lambda: (out / "metrics.jsonl").exists())
        for _ in range(duration // KILL_EVERY):
            time.sleep(KILL_EVERY / 2)
            for pid in trainers(job.pid)[-1:] if is_disturbed else []:
                os.kill(pid, signal.SIGKILL)
            time.sleep(KILL_EVERY / 2)
        steps = re.findall(r'"step": ?(\d+)', (out / "metrics.jsonl").read_text())
        job.terminate()
    return max(map(int, steps), default=0)


def share_kept(folder, duration):
    calm = steps_kept(folder, "ddlaunch", duration, False)
    print(f"ddtrain for {duration} s, a rank killed every {KILL_EVERY} s; {calm} steps if not:")
    for launcher in ("ddlaunch", "torchrun"):
        steps = steps_kept(folder, launcher, duration, True)
        print(f"  under {launcher}: {steps} steps, {steps / calm:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--restarts", type=int, default=0, help="of a PyTorch script on two hosts")
    parser.add_argument("--seconds", type=int, default=0, help="of each ddtrain run")
    wanted = parser.parse_args()
    with Cluster(2) as two:
        ours, peer = (seconds_to_restart(two.workdir, name) for name in ("ddlaunch", "torchrun"))
        report("From a rank's death to the new scripts' first line", ours, "torchrun", peer, "s")
        if wanted.restarts:
            restarts(two, wanted.restarts)
        if wanted.seconds:
            share_kept(two.workdir, wanted.seconds)
