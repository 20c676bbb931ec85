"""ddsh beside pdsh on real sshd hosts: `true` on 64, and labelled output from 8. Needs root."""

import os
import resource
import statistics
import subprocess
import time

from timing import report
from workstation import PDSH

from harness import Cluster

HOSTS = 64
REPEATS = 3
FLOOD_HOSTS = 8
LINE = "x" * 99
LINES = 500_000
CURVE = {"PDSH_SSH_ARGS_APPEND": "-oKexAlgorithms=curve25519-sha256"}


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
        "pdsh": (PDSH, {}),
        "pdsh -f 64, curve25519": ([*PDSH, "-f", "64"], CURVE),
    }
    results = medians(cluster, tools, ["-w", f"node[1-{HOSTS}]", "true"])
    (ours, our_cpu), (plain, plain_cpu), (tuned, _) = results.values()
    what = f"`ddsh true` on {HOSTS} hosts"
    report(what, ours, "pdsh", plain, "s", target=4.5)
    report(what, ours, "pdsh with `-f 64` and curve25519", tuned, "s", target=1.6)
    report(f"{what}, client CPU", our_cpu, "pdsh", plain_cpu, "s", target=20)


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
    ours, peer = (megabytes / wall for wall, _ in results.values())
    assert count_torn(cluster, ["ddsh", *arguments]) == (0, 0)
    what = f"`ddsh` output from {FLOOD_HOSTS} hosts, no line torn"
    report(what, ours, "pdsh", peer, "MB/s", target=6)


if __name__ == "__main__":
    with Cluster(HOSTS) as hosts:
        launch(hosts)
        flood(hosts)
