"""Hosts behind a jump host share one login to it."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import wait_until
from launching import ANNOUNCE, children_of, parent_of, stopped, wait_until_gone


def jump_host(lab, settings="", route="root@gate:{port}"):
    """a* and node2 lie behind a default sshd on node1. Returns a counter of the logins there."""
    port = lab.sshd()
    lab.know_everywhere()
    lab.configure(
        f"{settings}\nKexAlgorithms curve25519-sha256\nHost gate\nHostName node1\n"
        f"Host a*\nHostName node2\nHost a* node2\nProxyJump {route.format(port=port)}\n"
    )
    return lambda: (lab.dir / f"sshd-{port}.log").read_text().count("Accepted publickey")


def master_of(parent):
    """Its pid and its socket."""
    for pid in children_of(parent):
        words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        if "-N" in words:
            return pid, Path(words[words.index("-S") + 1])


def test_forty_hosts_cost_their_jump_host_one_login(lab):
    logins = jump_host(lab, f"Host a*\nPort {lab.sshd('MaxStartups 99', node='node2')}\nHost *")
    result = lab.run("ddsh", "-t", "100", "-w", "a[10-49]", "uname -n")
    assert sorted(result.stdout.splitlines()) == [f"a{k}: node2" for k in range(10, 50)]
    assert (logins(), result.stderr) == (1, "")


@pytest.mark.parametrize(
    ("settings", "route", "expected"),
    [
        ("", "node3,[10.71.1.1]:{port}", 1),
        ("Match final\nSendEnv LC_PAPER\nHost *", "gate:{port}", 1),
        ("", "ssh://gate:{port}", 2),
        ("Match exec true host node2\nProxyJump none\nHost *", "gate:{port}", 0),
        ("Host a*\nProxyCommand ssh -W %h:%p node3\nHost *", "gate:{port}", 0),
    ],
)
def test_the_route_is_the_one_that_ssh_would_take(lab, settings, route, expected):
    logins = jump_host(lab, f"Host a*\nHostName node2\nHost *\n{settings}", route)
    assert lab.run("ddsh", "-N", "-w", "a[1-2]", "uname -n").stdout == "node2\n" * 2
    assert logins() == expected


def test_the_users_own_master_for_the_jump_host_is_used(lab):
    own = f"Host gate\nControlMaster auto\nControlPath {lab.dir}/own\nControlPersist 100\nHost *"
    logins = jump_host(lab, own)
    lab.run("ssh", "a1", "true")
    lab.callback(lab.run, "ssh", "-O", "exit", "gate")
    lab.run("ddsh", "-w", "a[1-2]", "true")
    assert logins() == 1


def test_a_dead_host_and_a_new_key_of_the_jump_host_are_told(lab):
    jump_host(lab, "StrictHostKeyChecking accept-new\nHost a2\nPort 9\nHost *")
    lab.know(f"node2 {lab.public(lab.host_key)}")
    result = lab.run("ddsh", "-w", "a[1-2]", "echo ok", status=255)
    assert result.stdout == "a1: ok\n"
    assert re.search("a2: .*Connection refused", result.stderr)
    assert result.stderr.count("Permanently added '[node1]") == 1


def test_a_job_gets_a_new_hop_when_its_own_has_gone_silent_and_leaves_none(lab, launch):
    logins = jump_host(lab)
    flags = ["-w", "node3,node2", "--max-restarts", 1, "--connect-timeout", 2]
    job = launch(*flags, "sh", "-c", f"{ANNOUNCE}; exec sleep 600", on=lab.cluster)
    ranks = job.ranks(2)
    old, old_socket = master_of(job.keeper)
    with stopped(old):
        os.kill(parent_of(ranks[1]), signal.SIGKILL)
        job.ranks(2, attempt=1)
    wait_until_gone(old)
    new, new_socket = master_of(job.keeper)
    assert logins() == 2
    job.signal(signal.SIGTERM)
    job.wait()
    wait_until_gone(new)
    wait_until(lambda: not old_socket.parent.exists() and not new_socket.parent.exists())
