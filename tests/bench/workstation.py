"""Timing commands on a test cluster's workstation, near the hosts or far from them."""

import contextlib
import shutil
import subprocess
from pathlib import Path

from timing import medians

from store_wire import DRIVERS

PDSH = ["pdsh", "-R", "ssh", "-S"]
ROUND_TRIP_MS = 20
MOVE_AWAY = """
ip tuntap add near mode tap; ip tuntap add far mode tap
ip link set near master br0 up txqueuelen 30000; ip link set far up txqueuelen 30000
ip addr flush br0; ip addr add 10.71.0.1/16 dev far
"""
MOVE_BACK = "ip link del near; ip link del far; ip addr add 10.71.0.1/16 dev br0"
FORGET_NEIGHBOURS = ["ip", "neigh", "flush", "all"]


def torchrun_on(count):
    """What pdsh must run on each of the first hosts."""
    meeting = f"--nnodes {count} --node-rank %n --master-addr 10.71.1.1"
    return [shutil.which("torchrun"), *meeting.split()]


def timed(cluster, commands, repeats, cwd=None):
    """Medians, less the cost of entering the workstation."""

    def inside(command):
        return lambda: cluster.command(*(command() if callable(command) else command))

    entering, *times = medians(
        list(map(inside, [["true"], *commands])), repeats, cwd=cwd or cluster.workdir
    )
    return [time - entering for time in times]


def after_removing(paths, command):
    def prepared():
        for path in paths:
            shutil.rmtree(path, ignore_errors=True)
        return command

    return prepared


def tmp_of(cluster, node):
    holder = (cluster.dir / "machines" / node / "pid").read_text().strip()
    return Path(f"/proc/{holder}/root/tmp")


@contextlib.contextmanager
def far_away(cluster):
    """Puts ROUND_TRIP_MS between the workstation and the hosts, which stay near each other."""

    def move(script):
        cluster.run("sh", "-ec", script)
        for node in cluster.nodes:
            cluster.on(node, *FORGET_NEIGHBOURS)

    move(MOVE_AWAY)
    link = cluster.command(DRIVERS / "slow_link", "near", "far", str(ROUND_TRIP_MS // 2))
    with subprocess.Popen(link, stdin=subprocess.PIPE):
        yield
    move(MOVE_BACK)
