"""Starting ranks with --image on real Docker engines, beside pdsh and docker run. Needs root."""

import contextlib

from timing import report
from workstation import PDSH, timed, torchrun_on

from docker_lab import PYTHON_MOUNTS, Engine
from harness import Cluster

HOSTS = 4
RANKS = ["--nproc-per-node", "2", "--no-python", "true"]


def compare(cluster, count):
    hosts = ["-w", f"node[1-{count}]"]
    mounts = [f"--docker-arg={mount}" for mount in PYTHON_MOUNTS]
    docker = [*PDSH, *hosts, "docker", "run", "--rm", "--network=host", *PYTHON_MOUNTS, "base"]
    commands = [
        ["ddlaunch", *hosts, "--image", "base", *mounts, *RANKS],
        [*docker, *torchrun_on(count), *RANKS],
        [*docker, "true"],
    ]
    ours, peer, floor = timed(cluster, commands, 3)
    what = f"`--image` on {count} host{'s' * (count > 1)} × 2 ranks"
    report(what, ours, "pdsh + docker run + torchrun", peer, "s")
    print(f"  pdsh + docker run of `true`, with no launcher inside: {floor:.3f} s")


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
