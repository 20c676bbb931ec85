"""Starting and ending a job, beside torchrun and pdsh. Needs root.

source scripts/env.sh; PYTHONPATH=tests python tests/bench/launch.py
"""

import os
import re
import shutil
import signal
import statistics
import time

from timing import medians

from harness import Cluster, is_running
from launching import SLEEPER, Job, parent_of

REPEATS = 7
TORCHRUN = shutil.which("torchrun")


def row(what, ours, peer, name):
    print(f"{what:44} {ours:8.3f} s   {name} {peer:6.3f} s   {peer / ours:6.1f}x")


def pdsh_torchrun(hosts, *program):
    flags = (
        f"--nnodes {hosts} --nproc-per-node 2 --node-rank %n --master-addr 10.71.1.1 --no-python"
    )
    return ["pdsh", "-R", "ssh", "-S", "-w", f"node[1-{hosts}]", TORCHRUN, *flags.split(), *program]


def start_up(cluster):
    local = ["--nproc-per-node", "2", "--no-python", "true"]
    ours, peer = medians([["ddlaunch", *local], [TORCHRUN, "--standalone", *local]], REPEATS)
    row("one machine, 2 ranks of true", ours, peer, "torchrun")
    commands = [["true"], ["ddlaunch", "-w", "node[1-4]", *local], pdsh_torchrun(4, "true")]
    entering, ours, peer = medians(
        [cluster.command(*command) for command in commands], REPEATS, cwd=cluster.workdir
    )
    row("4 hosts x 2 ranks of true", ours - entering, peer - entering, "pdsh + torchrun")


def killed_rank(cluster):
    """From the kill until ddlaunch, every rank and every agent are gone."""
    times = []
    for _ in range(REPEATS):
        with Job(
            cluster.workdir, "-w", "node[1-4]", "--nproc-per-node", 2, *SLEEPER, on=cluster
        ) as job:
            ranks = job.ranks(8)
            everything = [*ranks, *map(parent_of, ranks), job.process.pid]
            start = time.perf_counter()
            os.kill(ranks[5], signal.SIGKILL)
            while any(map(is_running, everything)):
                time.sleep(0.001)
            times.append(time.perf_counter() - start)
    print(
        f"a killed rank's job gone, 4 hosts x 2 ranks: median {statistics.median(times):.3f} s,",
        end=" ",
    )
    print(f"worst {max(times):.3f} s")


def silent_host(cluster):
    for node, notice in (("node3", "node3: silent"), ("node1", "no word from node1")):
        with Job(cluster.workdir, "-w", "node[1-4]", *SLEEPER, on=cluster) as job:
            job.ranks(4)
            start = time.perf_counter()
            cluster.cut(node)
            job.wait_for(notice)
            print(f"silent {node} named after {time.perf_counter() - start:.1f} s")
            cluster.heal(node)


def agent_size(cluster):
    with Job(cluster.workdir, "-w", "node1", *SLEEPER, on=cluster) as job:
        agent = parent_of(job.ranks(1)[0])
        with open(f"/proc/{agent}/status") as status:
            resident = int(re.search(r"VmHWM:\s+(\d+)", status.read())[1]) / 1024
        size = os.path.getsize(f"/proc/{agent}/exe") / 2**20
        print(f"the agent: {size:.1f} MiB on disk, {resident:.1f} MiB resident")


def flood(cluster):
    lines = f"yes {'x' * 99} | head -500000"
    commands = [
        ["ddlaunch", "-w", "node[1-4]", "sh", "-c", lines],
        ["pdsh", "-R", "ssh", "-w", "node[1-4]", lines],
    ]
    ours, peer = medians(
        [cluster.command(*command) for command in commands], 3, cwd=cluster.workdir
    )
    row("4 hosts x 50 MB of labelled lines", ours, peer, "pdsh")


def many_hosts(count):
    with Cluster(count) as cluster:
        hosts = f"node[1-{count}]"
        commands = [
            ["ddlaunch", "-w", hosts, "true"],
            ["pdsh", "-R", "ssh", "-S", "-w", hosts, "true"],
        ]
        ours, peer = medians(
            [cluster.command(*command) for command in commands], 3, cwd=cluster.workdir
        )
        row(f"{count} hosts x 1 rank of true", ours, peer, "pdsh alone")


if __name__ == "__main__":
    with Cluster(4) as four:
        for measure in (start_up, killed_rank, silent_host, agent_size, flood):
            measure(four)
    many_hosts(64)
