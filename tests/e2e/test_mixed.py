"""Servers that differ: 8 H100 with NVSwitch, 4 A40 and 4 L40S, with a stand-in nvidia-smi."""

import re
import shutil

import pytest

from docker_lab import add_rdma
from harness import TESTS

H100 = "8 NVIDIA H100 80GB HBM3, fabric.state=Completed; driver 535.183.01"
MIXED = [H100, "4 NVIDIA A40; driver 550.90.07", "4 NVIDIA L40S; driver 580.65.06"]
SHOW = [
    "sh",
    "-c",
    'echo "$DDLAUNCH_HOST of $WORLD_SIZE nvls=$NCCL_NVLS_ENABLE ib=$NCCL_IB_DISABLE"',
]


def launch(cluster, inventories, *flags):
    """What each host's ranks saw, and ddlaunch's own lines."""
    shutil.copy(TESTS / "testbed" / "nvidia-smi", cluster.workdir)
    lines = [f'node{k} FAKE_GPUS="{gpus}"\n' for k, gpus in enumerate(inventories, 1)]
    (cluster.workdir / "hosts").write_text("".join(lines))
    path = f"--env=PATH={cluster.workdir}:/usr/bin"
    result = cluster.run("ddlaunch", "-H", "hosts", path, *flags, *SHOW)
    return sorted(re.findall(r"node\d of .*", result.stdout)), result.stderr.splitlines()


def about(word, lines):
    return [line for line in lines if word in line]


def test_agents_report_their_gpus(cluster):
    assert sorted(about("driver", launch(cluster, MIXED, "--dry-run")[1])) == [
        "ddlaunch: node1: 8 x NVIDIA H100 80GB HBM3, driver 535.183.01, NVSwitch",
        "ddlaunch: node2: 4 x NVIDIA A40, driver 550.90.07",
        "ddlaunch: node3: 4 x NVIDIA L40S, driver 580.65.06",
    ]


def test_only_the_nvswitch_node_of_a_mixed_job_loses_nvls(cluster):
    ranks, said = launch(cluster, MIXED)
    assert ranks == (
        ["node1 of 16 nvls=0 ib="] * 8
        + ["node2 of 16 nvls= ib="] * 4
        + ["node3 of 16 nvls= ib="] * 4
    )
    [line] = about("NCCL_NVLS_ENABLE=0", said)
    assert "NVSwitch is only on node1" in line


def test_the_users_own_nvls_setting_wins(cluster):
    ranks, _ = launch(cluster, MIXED, "--nproc-per-node=1", "--env=NCCL_NVLS_ENABLE=1")
    assert ranks == [f"node{k} of 3 nvls=1 ib=" for k in (1, 2, 3)]


@pytest.mark.parametrize("inventories", [[H100, H100], MIXED[1:], [H100, ""]])
def test_nvls_is_left_alone_unless_gpu_nodes_differ_in_it(cluster, inventories):
    ranks, said = launch(cluster, inventories, "--nproc-per-node=1")
    assert ranks == ["node1 of 2 nvls= ib=", "node2 of 2 nvls= ib="]
    assert not about("NCCL_NVLS", said)


def test_rdma_is_used_only_if_every_node_has_it(own_cluster):
    for node, state in (("node1", "4: ACTIVE"), ("node2", "4: ACTIVE"), ("node3", "1: DOWN")):
        add_rdma(own_cluster, node, state)

    def launch_on(count, *flags):
        ranks, said = launch(own_cluster, MIXED[1:2] * count, "--nproc-per-node=1", *flags)
        return [rank.split()[-1] for rank in ranks], about("RDMA", said)

    assert launch_on(2) == (["ib="] * 2, [])
    settings, [line] = launch_on(3)
    assert settings == ["ib=1"] * 3 and "RDMA is only on node[1-2], so the job uses sockets" in line
    assert launch_on(3, "--env=NCCL_IB_DISABLE=0")[0] == ["ib=0"] * 3
