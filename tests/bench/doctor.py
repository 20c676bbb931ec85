"""ddlaunch doctor, beside the usual check by hand: an all-reduce under pdsh and torchrun.

The doctor checks much more, and also imports torch on each host. Needs root.
"""

import shutil

from timing import report
from workstation import PDSH, timed

from harness import Cluster

SCRIPT = """
import os, torch, torch.distributed as dist
os.environ["GLOO_SOCKET_IFNAME"] = next(
    name for name in os.listdir("/sys/class/net") if name not in ("lo", "docker0")
)
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1 << 20))
print(torch.__version__, torch.cuda.device_count())
dist.destroy_process_group()
"""


def compare(cluster, count):
    hosts = ["-w", f"node[1-{count}]"]
    meeting = f"--nnodes {count} --node-rank %n --master-addr 10.71.1.1".split()
    by_hand = [*PDSH, *hosts, shutil.which("torchrun"), *meeting, cluster.workdir / "check.py"]
    ours, peer = timed(cluster, [["ddlaunch", "doctor", *hosts], by_hand], 1)
    report(f"`ddlaunch doctor` on {count} hosts", ours, "pdsh + torchrun all-reduce", peer, "s")


if __name__ == "__main__":
    with Cluster(8) as eight:
        (eight.workdir / "check.py").write_text(SCRIPT)
        for hosts in (2, 8):
            compare(eight, hosts)
