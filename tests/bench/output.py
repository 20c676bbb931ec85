"""Floods of labelled lines at two sizes, and the memory that they take. Needs root."""

from timing import report
from workstation import PDSH, after_removing, timed

from harness import Cluster

HOSTS = 4
LINE = "x" * 99


def lines(megabytes):
    return f"yes {LINE} | head -c {megabytes}000000"


def over_ssh(cluster, megabytes):
    hosts = ["-w", f"node[1-{HOSTS}]"]
    commands = [
        ["ddlaunch", *hosts, "sh", "-c", lines(megabytes)],
        [*PDSH, *hosts, lines(megabytes)],
    ]
    ours, peer = timed(cluster, commands, 2)
    what = f"Labelled and logged lines, {megabytes} MB from each of {HOSTS} hosts"
    report(what, ours, "pdsh, not logged,", peer, "s")


def on_one_machine(cluster, megabytes):
    flags = ["--standalone", "--nproc-per-node", "2", "--tee", "3", "--log-dir", "logs"]
    program = ["--no-python", "sh", "-c", lines(megabytes)]
    logs = [cluster.workdir / "logs"]
    commands = [after_removing(logs, [name, *flags, *program]) for name in ("ddlaunch", "torchrun")]
    ours, peer = timed(cluster, commands, 2)
    report(f"`--tee` of {megabytes} MB from each of 2 local ranks", ours, "torchrun", peer, "s")


if __name__ == "__main__":
    with Cluster(HOSTS) as hosts:
        for size in (10, 100):
            over_ssh(hosts, size)
            on_one_machine(hosts, size)
