"""A command on each node, with no ssh, as with torchrun."""

import re
import signal
from types import SimpleNamespace

import pytest

from harness import run, wait_until
from launching import ANNOUNCE, SLEEPER, wait_until_gone
from ssh_lab import environment

SHOW = [
    "sh",
    "-c",
    "echo $RANK $WORLD_SIZE $GROUP_RANK $MASTER_ADDR $MASTER_PORT $GLOO_SOCKET_IFNAME",
]


def c10d(nodes, endpoint="node1"):
    return [
        "--nnodes",
        nodes,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        endpoint,
        "--rdzv-id",
        "j",
    ]


@pytest.fixture
def start(own_cluster, launch):
    """Each test has hosts of its own, since the ports are torchrun's fixed ones."""

    def start(node, *arguments, **variables):
        enter = [own_cluster.script, "on", own_cluster.dir, node, "env", "-C", own_cluster.workdir]
        place = SimpleNamespace(
            workdir=own_cluster.workdir, command=lambda *words: [*enter, *words]
        )
        return launch(*arguments, on=place, env=environment(TMPDIR="/tmp", **variables))

    return start


def outputs(jobs):
    assert [job.wait() for job in jobs] == [0] * len(jobs)
    return [sorted(job.out.splitlines()) for job in jobs]


def test_static_nodes_start_in_any_order_and_get_their_own_interfaces(start):
    flags = ["--nnodes=3", "--master_addr=node2", "--master_port=29511"]
    early = start("node1", *flags, "--node_rank=2", *SHOW)
    other = start("node3", *flags, "--nproc_per_node=2", *SHOW, PET_NODE_RANK="1")
    early.wait_for("waiting for node2 on port 29511")
    assert outputs([start("node2", *flags, *SHOW), other, early]) == [
        ["0 4 0 10.71.1.2 29511 enp1s0"],
        ["1 4 1 10.71.1.2 29511 ens5", "2 4 1 10.71.1.2 29511 ens5"],
        ["3 4 2 10.71.1.2 29511 eth0"],
    ]


@pytest.mark.parametrize("name", ["node1", "NODE1", "10.71.1.1", "head.example", "[fd71::1]"])
def test_the_endpoints_host_knows_itself_by_any_name(own_cluster, start, name):
    for k, nic in ((1, "eth0"), (2, "enp1s0")):
        own_cluster.on(f"node{k}", "ip", "addr", "add", f"fd71::{k}/64", "dev", nic, "nodad")
        with (own_cluster.dir / "machines" / f"node{k}" / "hosts").open("a") as hosts:
            hosts.write("10.71.1.1 head.example\n")
    jobs = [start(node, *c10d(2, f"{name}:29444"), *SHOW) for node in ("node2", "node1")]
    (second,), (first,) = outputs(jobs)
    assert re.fullmatch(r"0 2 0 (10.71.1.1|fd71::1) 29444 eth0", first)
    assert second == first.replace("0 2 0", "1 2 1").replace("eth0", "enp1s0")


def test_two_commands_on_one_machine_make_two_nodes(start):
    jobs = [start("node1", *c10d(2, "localhost"), "printenv", "RANK") for _ in "12"]
    assert sorted(outputs(jobs)) == [["0"], ["1"]]


def test_an_elastic_job_takes_a_late_node_and_outlives_one_that_leaves(start):
    flags = [*c10d("1:3"), "--rdzv-conf", "last_call_timeout=0.1"]
    worker = ["sh", "-c", f'{ANNOUNCE}; echo "world=$WORLD_SIZE"; exec sleep 600']
    first = start("node1", *flags, *worker)
    alone = first.ranks(1)
    second = start("node2", *flags, *worker)
    second.wait_for("world=2")
    wait_until_gone(*alone)
    third = start("node3", *flags, *worker)
    for job in (first, second, third):
        job.wait_for("world=3")
    second.signal(signal.SIGTERM)
    assert second.wait() == 128 + signal.SIGTERM
    third.wait_for(r"rank=1 .*\nworld=2")
    third.process.kill()
    first.wait_for("world=1", 2)
    assert re.findall(r"world=(\d)", first.out) == list("12321")
    assert "node2 left the job" in first.err


def test_every_node_hears_the_first_cause_and_only_a_secret_lets_output_cross(start):
    script = "[ $RANK = 1 ] || exec sleep 600; echo private words >&2; exit 7"
    for secret in ("", "s3cret"):
        jobs = [
            start(node, *c10d(2), "sh", "-c", script, DDLAUNCH_SECRET=secret)
            for node in ("node1", "node2")
        ]
        for job in jobs:
            assert job.wait() == 7
            assert job.last_line == "ddlaunch: first cause: rank 1 on node2 exited with code 7"
        assert ("private words" in jobs[0].err) == bool(secret)
        assert "private words" in jobs[1].err


def test_a_failure_restarts_every_node(start):
    script = (
        "case $TORCHELASTIC_RESTART_COUNT$RANK in 01) exit 1;; 00) exec sleep 600;; esac; echo done"
    )
    jobs = [
        start(node, *c10d(2), "--max-restarts=1", "sh", "-c", script) for node in ("node1", "node2")
    ]
    assert outputs(jobs) == [["done"], ["done"]]


@pytest.mark.parametrize("lost", [0, 1])
def test_a_node_that_is_stopped_ends_a_fixed_job_and_is_named(start, lost):
    jobs = [start(node, *c10d(2), *SLEEPER) for node in ("node1", "node2")]
    pids = [job.ranks(1)[0] for job in jobs]
    jobs[lost].signal(signal.SIGTERM)
    assert jobs[1 - lost].wait() == 125
    assert f"node{lost + 1} left the job: stopped by SIGTERM" in jobs[1 - lost].last_line
    wait_until_gone(*pids)


def test_keep_alive_settings_time_a_silent_node(own_cluster, start):
    flags = [*c10d(2), "--rdzv-conf", "keep_alive_interval=1,keep_alive_max_attempt=3"]
    jobs = [start(node, *flags, *SLEEPER) for node in ("node1", "node2")]
    pids = [job.ranks(1)[0] for job in jobs]
    own_cluster.cut("node2")
    assert [job.wait() for job in jobs] == [125, 125]
    assert "node2 was lost: silent for over 3 s" in jobs[0].last_line
    wait_until_gone(*pids)


def test_only_holders_of_the_secret_join(start):
    show = ["sh", "-c", "echo $DDLAUNCH_HOST ${DDLAUNCH_SECRET-hidden}"]
    host = start("node1", *c10d(2), *show, DDLAUNCH_SECRET="right")
    strangers = [
        start("node3", *c10d(2), *show, DDLAUNCH_SECRET=secret) for secret in ("wrong", "")
    ]
    for job in strangers:
        assert job.wait() == 125 and "DDLAUNCH_SECRET" in job.last_line and not job.out
    guest = start("node2", *c10d(2), *show, DDLAUNCH_SECRET="right")
    assert outputs([host, guest]) == [["node1 hidden"], ["node2 hidden"]]


def test_a_public_address_needs_the_secret(own_cluster, start):
    # A documentation range, which exists only on the test's own bridge.
    for k, nic in ((1, "eth0"), (2, "enp1s0")):
        own_cluster.on(f"node{k}", "ip", "addr", "add", f"203.0.113.{k}/24", "dev", nic)
    flags = c10d(2, "203.0.113.1")
    host, guest = (start(node, *flags, "echo", "ran") for node in ("node1", "node2"))
    assert guest.wait() == 125 and "public address needs DDLAUNCH_SECRET" in guest.last_line
    host.signal(signal.SIGINT)
    assert host.wait() and not host.out
    jobs = [start(node, *flags, "echo", "ran", DDLAUNCH_SECRET="s") for node in ("node1", "node2")]
    assert outputs(jobs) == [["ran"], ["ran"]]


def test_each_node_runs_its_own_command_and_environment(start):
    first = start("node1", *c10d(2), "--env", "A=1", "sh", "-c", "echo one $A $B")
    second = start("node2", *c10d(2), "sh", "-c", "echo two $A $B", B="2")
    assert outputs([first, second]) == [["one 1"], ["two 2"]]


def test_a_mistaken_node_is_told_and_the_job_waits_for_the_right_one(start):
    flags = ["--master-addr", "node1", "printenv", "RANK"]
    host = start("node1", "--nnodes=3", *flags)
    twins = [start(node, "--nnodes=3", "--node-rank=1", *flags) for node in ("node2", "node3")]
    (refused,) = wait_until(lambda: [job for job in twins if job.process.poll() is not None])
    assert refused.wait() == 125 and "--node-rank 1" in refused.last_line
    twins.remove(refused)
    other = start("node3", "--nnodes=4", "--node-rank=2", *flags)
    assert other.wait() == 125 and "--nnodes" in other.last_line
    last = start("node3", "--nnodes=3", "--node-rank=2", *flags)
    assert outputs([host, *twins, last]) == [["0"], ["1"], ["2"]]


def test_waiting_has_an_end_on_both_sides(start):
    conf = ["--rdzv-conf", "join_timeout=0.5", "true"]
    host, guest = start("node1", *c10d(2), *conf), start("node2", *c10d(2, "node3"), *conf)
    assert host.wait() == 125 and "gave up after 0.5 s with 1 of 2 nodes" in host.last_line
    assert guest.wait() == 125 and "cannot reach node3 on TCP port 29400" in guest.last_line


def test_local_addr_chooses_the_interface(own_cluster, start):
    ends = [f"{own_cluster.prefix}-node{k}" for k in (1, 2)]
    run(
        "ip",
        "-n",
        ends[0],
        "link",
        "add",
        "fast",
        "type",
        "veth",
        "peer",
        "name",
        "fast",
        "netns",
        ends[1],
    )
    for k, end in enumerate(ends, 1):
        run("ip", "-n", end, "addr", "add", f"10.99.0.{k}/24", "dev", "fast")
        run("ip", "-n", end, "link", "set", "fast", "up")
    for end in ends:
        wait_until(
            lambda end=end: "state UP" in run("ip", "-n", end, "link", "show", "fast").stdout
        )
    jobs = [start(f"node{k}", *c10d(2), "--local-addr", f"10.99.0.{k}", *SHOW) for k in (1, 2)]
    assert outputs(jobs) == [["0 2 0 10.99.0.1 29400 fast"], ["1 2 1 10.99.0.1 29400 fast"]]
