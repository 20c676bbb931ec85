"""ddsh beside pdsh on real sshd hosts: `true` on 64, and labelled output from 8. Needs root.

source scripts/env.sh; PYTHONPATH=tests python tests/bench/ddsh.py
"""

import os
import resource
import statistics
import subprocess
import time

from harness import Cluster

HOSTS = 64
REPEATS = 5
FLOOD_HOSTS = 8
LINE = "x" * 99
LINES = 500_000
CURVE = {"PDSH_SSH_ARGS_APPEND": "-oKexAlgorithms=curve25519-sha256"}
PDSH = ["pdsh", "-R", "ssh", "-S"]


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(cluster, command, env, out):
    """Wall and client CPU seconds. The servers are not our descendants, so theirs is left out."""
    cpu, start = children_cpu(), time.perf_counter()
    subprocess.run(cluster.command(*command), env=os.environ | env, stdout=out, check=True)
    return time.perf_counter() - start, children_cpu() - cpu


def medians(cluster, tools, arguments):
    """Interleaved, and less the cost of entering the workstation."""
    commands = {name: ([*tool, *arguments], env) for name, (tool, env) in tools.items()}
    commands["entering"] = (["true"], {})
    runs = {name: [] for name in commands}
    for _ in range(REPEATS):
        for name, (command, env) in commands.items():
            runs[name].append(measure(cluster, command, env, subprocess.DEVNULL))
    middle = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)]
        for name, rows in runs.items()
    }
    wall, cpu = middle.pop("entering")
    return {name: (row[0] - wall, row[1] - cpu) for name, row in middle.items()}


def launch(cluster):
    tools = {
        "ddsh": (["ddsh"], {}),
        "ddsh -f 64": (["ddsh", "-f", "64"], {}),
        "pdsh": (PDSH, {}),
        "pdsh -f 64, curve25519": ([*PDSH, "-f", "64"], CURVE),
    }
    results = medians(cluster, tools, ["-w", f"node[1-{HOSTS}]", "true"])
    our_wall, our_cpu = results["ddsh"]
    print(f"`true` on {HOSTS} hosts")
    for name, (wall, cpu) in results.items():
        print(
            f"  {name:24}{wall:6.2f} s ({wall / our_wall:4.1f}x)"
            f"{cpu:8.3f} s of client CPU ({cpu / our_cpu:4.1f}x)"
        )


def count_torn(cluster, command):
    hosts = cluster.nodes[:FLOOD_HOSTS]
    missing = {f"{host}: {LINE}\n".encode(): LINES for host in hosts}
    torn = 0
    with subprocess.Popen(cluster.command(*command), stdout=subprocess.PIPE) as process:
        for line in process.stdout:
            if line in missing:
                missing[line] -= 1
            else:
                torn += 1
    return torn, sum(missing.values())


def flood(cluster):
    source = cluster.workdir / "lines"
    source.write_text(f"{LINE}\n" * LINES)
    megabytes = FLOOD_HOSTS * source.stat().st_size / 1e6
    arguments = ["-w", f"node[1-{FLOOD_HOSTS}]", "cat", str(source)]
    tools = {"ddsh": (["ddsh"], {}), "pdsh": (PDSH, {})}
    results = medians(cluster, tools, arguments)
    print(f"{megabytes:.0f} MB in 100-byte lines from {FLOOD_HOSTS} hosts")
    for name, (wall, cpu) in results.items():
        torn, missing = count_torn(cluster, [*tools[name][0], *arguments])
        print(
            f"  {name:24}{megabytes / wall:6.0f} MB/s ({wall / results['ddsh'][0]:4.1f}x the time)"
            f"{cpu:6.2f} s of client CPU, {torn} lines torn, {missing} missing"
        )


if __name__ == "__main__":
    with Cluster(HOSTS) as hosts:
        launch(hosts)
        flood(hosts)
