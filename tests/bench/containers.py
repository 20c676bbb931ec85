"""Starting ranks with --image on real Docker engines, beside pdsh and docker run. Needs root."""

import contextlib
import shutil

from timing import report
from workstation import PDSH, timed

from docker_lab import PYTHON_MOUNTS, Engine
from harness import Cluster

HOSTS = 4
RANKS = ["--nproc-per-node", "2", "--no-python", "true"]


def compare(cluster, count):
    hosts = ["-w", f"node[1-{count}]"]
    mounts = [f"--docker-arg={mount}" for mount in PYTHON_MOUNTS]
    docker = [*PDSH, *hosts, "docker", "run", "--rm", "--network=host", *PYTHON_MOUNTS, "base"]
    meeting = f"--nnodes {count} --node-rank %n --master-addr 10.71.1.1".split()
    commands = [
        ["ddlaunch", *hosts, "--image", "base", *mounts, *RANKS],
        [*docker, shutil.which("torchrun"), *meeting, *RANKS],
        [*docker, "true"],
    ]
    ours, peer, floor = timed(cluster, commands, 3)
    what = f"`--image` on {count} host{'s' * (count > 1)} × 2 ranks"
    report(what, ours, "pdsh + docker run + torchrun", peer, "s")
    report(what, ours, "pdsh + docker run alone", floor, "s")


def main():
    with Cluster(HOSTS) as cluster, contextlib.ExitStack() as engines:
        for node in cluster.nodes:
            enter = [cluster.script, "on", cluster.dir, node]
            engine = engines.enter_context(Engine(cluster.dir / node, enter))
            cluster.on(node, "ln", "-s", engine.dir / "docker.sock", "/run/docker.sock")
        for count in (1, HOSTS):
            compare(cluster, count)


if __name__ == "__main__":
    main()
