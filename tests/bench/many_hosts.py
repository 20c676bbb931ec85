"""Starting `true` on 1 to 200 hosts, beside pdsh, which only runs it. Needs root.

A first launch sends the agent to each host. Arguments are other host counts to try.
"""

import shutil
import sys

from timing import report
from workstation import PDSH, ROUND_TRIP_MS, far_away, timed, tmp_of

from harness import Cluster


def compare(cluster, count, where):
    launch = ["ddlaunch", "-w", f"node[1-{count}]", "true"]

    def first_launch():
        for node in cluster.nodes[:count]:
            for cache in tmp_of(cluster, node).glob("ddlaunch-*"):
                shutil.rmtree(cache)
        return launch

    pdsh = [*PDSH, *launch[1:]]
    first, cached, peer = timed(cluster, [first_launch, launch, pdsh], 5 if count < 50 else 2)
    what = f"Launch on {count} host{'s' * (count > 1)}{where}"
    report(f"{what}, agent cached", cached, "pdsh alone", peer, "s")
    report(f"{what}, first time", first, "pdsh alone", peer, "s")


def main(counts):
    with Cluster(max(counts)) as cluster:
        for count in counts:
            compare(cluster, count, "")
        with far_away(cluster):
            for count in counts:
                compare(cluster, count, f" {ROUND_TRIP_MS} ms away")


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [1, 8, 64, 200])
