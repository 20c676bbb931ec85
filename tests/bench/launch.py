"""Starting and ending a job, beside torchrun and pdsh. Needs root."""

import os
import re
import signal
import statistics
import time

from timing import medians, report
from workstation import PDSH, ROUND_TRIP_MS, far_away, timed, torchrun_on

from harness import Cluster, is_running
from launching import SLEEPER, Job, parent_of

REPEATS = 7
RANKS = ["--nproc-per-node", "2", "--no-python", "true"]


def start_up(cluster):
    commands = [["ddlaunch", *RANKS], ["torchrun", "--standalone", *RANKS]]
    ours, peer = medians(commands, REPEATS)
    report("Launch of 2 ranks on one machine", ours, "torchrun", peer, "s", target=40)
    compare_over_ssh(cluster, "", target=15)
    with far_away(cluster):
        compare_over_ssh(cluster, f", {ROUND_TRIP_MS} ms away")


def compare_over_ssh(cluster, where, target=None):
    hosts = ["-w", "node[1-4]"]
    commands = [["ddlaunch", *hosts, *RANKS], [*PDSH, *hosts, *torchrun_on(4), *RANKS]]
    ours, peer = timed(cluster, commands, 3)
    report(f"Launch of 4 hosts × 2 ranks{where}", ours, "pdsh + torchrun", peer, "s", target)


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


if __name__ == "__main__":
    with Cluster(4) as four:
        for measure in (start_up, killed_rank, silent_host, agent_size):
            measure(four)
