"""Time and memory of the launcher at a usual size and at ten times that. Needs root."""

import subprocess
import time

from harness import Cluster
from launching import ANNOUNCE, Job, parent_of
from ssh_lab import peak_memory_kib

WAIT = f"{ANNOUNCE}; exec sleep 600"


def measure(cluster, flags, script, ranks):
    """Until every rank is up. The keeper's memory, and that of rank 0's agent, in MiB."""
    start = time.perf_counter()
    with Job(
        cluster.workdir, *flags, "sh", "-c", script, on=cluster, stderr=subprocess.DEVNULL
    ) as job:
        first = job.ranks(ranks)[0]
        seconds = time.perf_counter() - start
        sizes = [peak_memory_kib(pid) / 1024 for pid in (job.keeper, parent_of(first))]
        job.process.terminate()
        job.wait()
    return seconds, *sizes


def hosts(cluster, count):
    return measure(cluster, ["-w", f"node[1-{count}]"], WAIT, count)


def ranks_on_each_of_four_hosts(cluster, count):
    return measure(cluster, ["-w", "node[1-4]", "--nproc-per-node", count], WAIT, 4 * count)


def megabytes_of_output(cluster, count):
    flood = f"yes {'x' * 99} | head -c {count}000000 >&2; {WAIT}"
    return measure(cluster, ["-w", "node1"], flood, 1)


def seconds_of_running(cluster, count):
    steps = f"for step in $(seq {20 * count}); do echo step $step >&2; sleep 0.05; done; {WAIT}"
    return measure(cluster, ["-w", "node[1-4]"], steps, 4)


USUAL = {hosts: 20, ranks_on_each_of_four_hosts: 8, megabytes_of_output: 200, seconds_of_running: 5}


def main():
    print(f"{'':36}{'seconds':>9}{'keeper MiB':>12}{'agent MiB':>11}")
    with Cluster(200) as cluster:
        hosts(cluster, 200)  # caches the agent
        for load, usual in USUAL.items():
            for size in usual, 10 * usual:
                seconds, keeper, agent = load(cluster, size)
                what = f"{size} {load.__name__.replace('_', ' ')}"
                print(f"{what:36}{seconds:9.2f}{keeper:12.1f}{agent:11.1f}", flush=True)


if __name__ == "__main__":
    main()
