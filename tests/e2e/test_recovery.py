"""Restarts, spares, split networks, and a workstation that goes away."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from harness import is_running, run, wait_until
from launching import ANNOUNCE, SLEEPER, parent_of, stopped, wait_until_gone

# Runs until the file "finish" appears. A second attempt beside the first would find the lock taken.
WORKER = ["sh", "-c", f"{ANNOUNCE}; until [ -e finish ]; do sleep 0.05; done"]
EXCLUSIVE = ["sh", "-c", 'exec flock -n -E 99 -F lock.$RANK "$@"', "sh", *WORKER]
QUICK = ["--node-timeout", "0.5"]


def finish(cluster, job):
    (cluster.workdir / "finish").touch()
    assert job.wait() == 0
    assert "code 99" not in job.err


def cut_workstation(cluster, is_cut):
    rules = """table ip away {
        chain rx { type filter hook input priority 0; iif br0 drop; }
        chain tx { type filter hook output priority 0; oif br0 drop; }
    }"""
    cluster.run("nft", "-f", "-", input=rules if is_cut else "delete table ip away")


def test_a_restart_has_one_number_an_empty_store_and_none_of_the_old_processes(cluster):
    script = """
import fcntl, os, socket, struct, time
lock = open("lock" + os.environ["RANK"], "w")
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
if os.fork() == 0:
    os.setsid()
    time.sleep(600)
store = socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
store.sendall(struct.pack("<BI", 0, 0x3C85F7CE))
def add(delta):
    store.sendall(struct.pack("<BQ1sq", 4, 1, b"k", delta))
    return struct.unpack("<q", store.recv(8))[0]
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
print(attempt, add(1))
add(10)
while add(0) < 33:
    time.sleep(0.01)
if attempt != "2":
    os._exit(1) if os.environ["RANK"] == "1" else time.sleep(600)
"""
    flags = ["-w", "node[1-3]", "--max-restarts", "2"]
    result = cluster.run("ddlaunch", *flags, "/usr/bin/python3", "-u", "-c", script)
    rows = [line.split()[1:] for line in result.stdout.splitlines()]
    seen = sorted((int(attempt), int(count) % 10) for attempt, count in rows)
    assert seen == [(attempt, count) for attempt in range(3) for count in (1, 2, 3)]
    assert "the same failure 2 times in a row" in result.stderr
    assert "finished after 3 attempts" in result.stderr


def test_restarts_run_out_and_back_off():
    result = run("ddlaunch", "--max-restarts", "3", "sh", "-c", "echo try; exit 4", status=4)
    assert result.stdout == "try\n" * 4
    assert "restart 3 of 3, in 0.5 s since attempts fail at once" in result.stderr


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_agent_is_started_again(cluster, launch, victim):
    job = launch("-w", "node[1-2]", "--max-restarts", 1, *EXCLUSIVE, on=cluster)
    os.kill(parent_of(job.ranks(2)[victim]), signal.SIGKILL)
    assert job.hosts(2, attempt=1) == ["node1", "node2"]
    finish(cluster, job)
    assert f"first cause: node{victim + 1}" in job.err


def test_a_spare_replaces_a_lost_node(own_cluster, launch):
    job = launch("-w", "node[1-3]", "--spares", 1, *QUICK, *EXCLUSIVE, on=own_cluster)
    assert job.hosts(2) == ["node1", "node2"]
    own_cluster.cut("node2")
    assert job.hosts(2, attempt=1) == ["node1", "node3"]
    finish(own_cluster, job)


def test_a_spare_replaces_a_node_that_keeps_failing(cluster):
    (cluster.workdir / "hosts").write_text("node3 spare\nnode1\nnode2\n")
    script = "[ $DDLAUNCH_HOST != node2 ] || exit 3; echo ok$TORCHELASTIC_RESTART_COUNT"
    result = cluster.run("ddlaunch", "-H", "hosts", "--max-restarts", "5", "sh", "-c", script)
    assert "[node3:1] ok2\n" in result.stdout
    assert "node2 has failed 2 times in a row" in result.stderr


def test_a_spare_is_never_one_node_too_many_while_ranks_keep_crashing(lab):
    lab.configure("Host a1 a2\nHostName node1\nHost a*\nHostName node2\n")
    attempt = "$TORCHELASTIC_RESTART_COUNT"
    meet = f"touch {attempt}.$RANK; until [ $(ls {attempt}.* | wc -l) = 4 ]; do sleep 0.01; done"
    script = f"echo size $WORLD_SIZE; {meet}; [ $RANK != {attempt} ]"
    flags = ["-w", "a[1-5]", "--spares", "1", "--max-restarts", "4"]
    result = lab.run("ddlaunch", *flags, "sh", "-c", script)
    assert re.findall(r"size (\d+)", result.stdout) == ["4"] * 20
    assert "finished after 5 attempts" in result.stderr


def test_a_spare_replaces_a_host_that_is_down_from_the_start(cluster):
    (cluster.workdir / "hosts").write_text("node1 port=1\nnode2\nnode3 spare\n")
    result = cluster.run("ddlaunch", "-H", "hosts", "echo", "ok")
    assert sorted(result.stdout.splitlines()) == ["[node2:0] ok", "[node3:1] ok"]
    assert re.search("node1: .*refused", result.stderr)


def test_an_elastic_job_shrinks_and_grows_again(own_cluster, launch):
    job = launch("-w", "node[1-3]", "--nnodes", "2:3", *QUICK, *EXCLUSIVE, on=own_cluster)
    job.ranks(3)
    own_cluster.cut("node2")
    assert job.hosts(2, attempt=1) == ["node1", "node3"]
    own_cluster.heal("node2")
    assert job.hosts(3, attempt=2) == ["node1", "node2", "node3"]
    finish(own_cluster, job)


def test_losing_the_first_node_is_survived_and_rank_0s_move_is_announced(own_cluster, launch):
    job = launch("-w", "node[1-3]", "--spares", 1, *QUICK, *EXCLUSIVE, on=own_cluster)
    job.ranks(2)
    own_cluster.cut("node1")
    assert job.hosts(2, attempt=1) == ["node2", "node3"]
    finish(own_cluster, job)
    assert "rank 0 has moved from node1 to node2" in job.err


@pytest.mark.parametrize(
    ("hosts", "winners"), [("node[1-3]", ["node2", "node3"]), ("node[1-2]", ["node1"])]
)
def test_only_one_side_of_a_split_goes_on(own_cluster, launch, hosts, winners):
    """The workstation sees both sides. The majority wins, and a tie goes to the coordinator."""
    job = launch("-w", hosts, "--nnodes", "1:3", *QUICK, *EXCLUSIVE, on=own_cluster)
    job.ranks(len(winners) + 1)
    rule = "type filter hook input priority 0; iif eth0 ip saddr 10.71.1.0/24 drop;"
    own_cluster.on("node1", "nft", "-f", "-", input=f"table ip t {{ chain c {{ {rule} }}; }}")
    assert job.hosts(len(winners), attempt=1) == winners
    finish(own_cluster, job)
    assert job.out.count("up attempt=1") == len(winners)


def test_rank_0_stays_where_it_has_moved_to(own_cluster, launch):
    job = launch("-w", "node[1-3]", "--nnodes", "2:3", *QUICK, *EXCLUSIVE, on=own_cluster)
    job.ranks(3)
    own_cluster.cut("node1")
    assert job.hosts(2, attempt=1) == ["node2", "node3"]
    own_cluster.heal("node1")
    assert job.hosts(3, attempt=2) == ["node2", "node1", "node3"]
    finish(own_cluster, job)
    # What node1 made of its time alone is no failure of the job's.
    assert re.search(
        r"node1 said this while it was out of reach:\n.*first cause: node[23]", job.err
    )
    assert re.findall(r"attempt \d: (\w+)", job.err) == ["node1"]


def test_a_frozen_agents_ranks_are_gone_before_the_next_attempt(cluster, launch):
    job = launch("-w", "node[1-3]", "--spares", 1, *QUICK, *EXCLUSIVE, on=cluster)
    rank = job.ranks(2)[1]
    with stopped(parent_of(rank)):
        job.ranks(2, attempt=1)
        assert not is_running(rank)
    finish(cluster, job)


def test_a_node_that_keeps_being_lost_is_left_out(cluster, launch):
    script = f"[ $DDLAUNCH_HOST != node3 ] || kill -9 $PPID; {WORKER[2]}"
    job = launch("-w", "node[1-3]", "--nnodes", "2:3", "sh", "-c", script, on=cluster)
    job.wait_for("node3 has been lost 3 times in a row")
    finish(cluster, job)


def test_a_node_that_was_left_out_is_recalled_when_it_is_needed(own_cluster, launch):
    script = f"[ $DDLAUNCH_HOST != node2 ] || [ -e mended ] || exit 3; {WORKER[2]}"
    flags = ["-w", "node[1-3]", "--spares", 1, "--max-restarts", 2, *QUICK]
    job = launch(*flags, "sh", "-c", script, on=own_cluster)
    assert job.hosts(2, attempt=2) == ["node1", "node3"]
    (own_cluster.workdir / "mended").touch()
    own_cluster.cut("node3")
    assert job.hosts(2, attempt=3) == ["node1", "node2"]
    finish(own_cluster, job)


def test_a_node_that_others_cannot_reach_is_replaced(own_cluster):
    rule = "type filter hook input priority 0; iif enp1s0 tcp dport != 22 tcp flags == syn reject;"
    own_cluster.on("node2", "nft", "-f", "-", input=f"table ip t {{ chain c {{ {rule} }}; }}")
    result = own_cluster.run("ddlaunch", "-w", "node[1-3]", "--spares", "1", "echo", "ok")
    assert sorted(result.stdout.splitlines()) == ["[node1:0] ok", "[node3:1] ok"]
    assert "node1 cannot reach node2" in result.stderr


def test_a_stop_that_reaches_no_host_is_not_taken_for_an_end(own_cluster, launch):
    (own_cluster.workdir / "hosts").write_text("node[1-2]\nnode3 spare port=1\n")
    name = f"unreached-{os.getpid()}"
    job = launch("-H", "hosts", "--name", name, *SLEEPER, on=own_cluster)
    ranks = job.ranks(2)
    cut_workstation(own_cluster, True)
    job.signal(signal.SIGINT)
    job.wait_for("no host can be reached")
    job.signal(signal.SIGINT)
    assert job.wait() == 125
    own_cluster.run("ddlaunch", "--name", name, "true", status=2)
    cut_workstation(own_cluster, False)
    own_cluster.run("ddlaunch", "stop", name)
    wait_until_gone(*ranks)


def test_a_blip_ends_nothing(own_cluster, launch):
    job = launch("-w", "node[1-3]", "--node-timeout", 600, *WORKER, on=own_cluster)
    job.ranks(3)
    own_cluster.cut("node2")
    job.wait_for("node2: silent for 3 s")
    own_cluster.heal("node2")
    job.wait_for("node2 answers again")
    finish(own_cluster, job)


def test_a_workstation_that_loses_its_link_catches_up(own_cluster, launch):
    script = (
        f"{ANNOUNCE}; i=0; until [ -e finish ]; do echo $((i += 1)); sleep 0.02; done; echo end $i"
    )
    job = launch("-w", "node[1-2]", *QUICK, "sh", "-c", script, on=own_cluster)
    ranks = job.ranks(2)
    cut_workstation(own_cluster, True)
    job.wait_for("ssh lost the connection")
    assert all(map(is_running, ranks))
    cut_workstation(own_cluster, False)
    job.wait_for("connected again")
    finish(own_cluster, job)
    for label in ("node1:0", "node2:1"):
        last = int(re.search(rf"{label}\] end (\d+)", job.out)[1])
        assert re.findall(rf"{label}\] (\d+)\n", job.out) == [str(i + 1) for i in range(last)]


def test_a_job_that_ends_while_the_workstation_is_away_still_tells_how(own_cluster, launch):
    script = f"{WORKER[2]}; echo last words; exit $((RANK * 6))"
    job = launch("-w", "node[1-2]", "sh", "-c", script, on=own_cluster)
    agents = [parent_of(rank) for rank in job.ranks(2)]
    cut_workstation(own_cluster, True)
    (own_cluster.workdir / "finish").touch()
    wait_until_gone(*agents)
    job.wait_for("ssh lost the connection")
    cut_workstation(own_cluster, False)
    assert job.wait() == 6
    assert "[node2:1] last words\n" in job.out
    assert job.last_line.endswith("rank 1 on node2 exited with code 6")


def test_the_end_is_kept_for_the_workstation_even_with_a_full_disk(own_cluster, launch):
    script = f"{WORKER[2]}; echo last words"
    job = launch("-w", "node1", "--max-restarts", 1, "sh", "-c", script, on=own_cluster)
    job.ranks(1)
    own_cluster.on("node1", "sh", "-c", "mount -t tmpfs -o size=4k full /tmp; yes >/tmp/x; true")
    cut_workstation(own_cluster, True)
    (own_cluster.workdir / "finish").touch()
    job.wait_for("ssh lost the connection")
    cut_workstation(own_cluster, False)
    assert job.wait() == 0
    assert job.out.count("last words") == 1
    assert "attempt=1" not in job.out


def test_a_workstation_that_shuts_down_leaves_a_detached_job_running(cluster):
    name = f"shutdown-{os.getpid()}"
    script = "echo $$ > rank; exec sleep 600"
    cluster.run("ddlaunch", "-w", "node1", "--detach", "--name", name, "sh", "-c", script)
    [record] = Path(os.environ["XDG_STATE_HOME"]).glob(f"ddlaunch/jobs/*-{name}/events.jsonl")
    keeper = json.loads(record.read_text().splitlines()[0])["pid"]
    os.kill(keeper, signal.SIGTERM)
    wait_until_gone(keeper)
    pid_file = cluster.workdir / "rank"
    rank = int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))
    assert is_running(rank)
    cluster.run("ddlaunch", "stop", name)
    wait_until_gone(rank)


def state(cluster, name):
    return json.loads(cluster.run("ddlaunch", "status", "--json", name).stdout)


def test_a_detached_job_is_found_by_name_until_after_its_end(cluster, launch):
    name = f"detached-{os.getpid()}"
    flags = ["-w", "node[1-2]", "--detach", "--name", name]
    script = f"{WORKER[2]}; echo bye; exit $((RANK * 5))"
    assert f"ddlaunch attach {name}" in cluster.run("ddlaunch", *flags, "sh", "-c", script).stderr
    assert state(cluster, name)["state"] == "running"
    assert "already running" in cluster.run("ddlaunch", *flags, "true", status=2).stderr
    guests = [launch("attach", name, on=cluster) for _ in range(2)]
    for guest in guests:
        guest.ranks(2)
    guests[0].signal(signal.SIGINT)
    guests[0].wait()
    (cluster.workdir / "finish").touch()
    assert guests[1].wait() == 5
    assert "[node2:1] bye" in guests[1].out
    assert "[node2:1] bye" in cluster.run("ddlaunch", "logs", name).stdout
    assert (state(cluster, name)["state"], state(cluster, name)["status"]) == ("failed", 5)


def test_a_closed_terminal_detaches_a_job_over_ssh_and_stop_ends_it(cluster, launch):
    name = f"hangup-{os.getpid()}"
    job = launch("-w", "node[1-2]", "--name", name, *SLEEPER, on=cluster)
    ranks = job.ranks(2)
    job.signal(signal.SIGHUP)
    job.wait()
    wait_until(lambda: "the job goes on" in cluster.run("ddlaunch", "logs", name).stdout)
    assert all(map(is_running, ranks))
    cluster.run("ddlaunch", "stop", name)
    assert not any(map(is_running, ranks))
    assert state(cluster, name)["state"] == "stopped"


@pytest.mark.parametrize("command", ["stop", "attach"])
def test_a_job_that_has_lost_its_keeper_can_be_reached_again(cluster, launch, command):
    name = f"{command}-{os.getpid()}"
    job = launch("-w", "node[1-2]", "--name", name, *WORKER, on=cluster)
    ranks = job.ranks(2)
    os.kill(job.keeper, signal.SIGKILL)
    assert job.wait() == 125
    assert f"ddlaunch stop {name}" in job.last_line
    assert all(map(is_running, ranks))
    again = launch(command, name, on=cluster)
    if command == "attach":
        (cluster.workdir / "finish").touch()
    assert again.wait() == 0
    wait_until_gone(*ranks)
    assert state(cluster, name)["state"] == {"stop": "stopped", "attach": "finished"}[command]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_another_user_cannot_stop_a_job(launch):
    name = f"mine-{os.getpid()}"
    job = launch("--name", name, *SLEEPER)
    [rank] = job.ranks(1)
    with open("/proc/net/unix") as sockets:
        [address] = re.findall(rf"@(ddlaunch-0-\S+-{name})@", sockets.read())
    ask = f"""
import socket
keeper = socket.socket(socket.AF_UNIX)
keeper.connect("\\0{address}".ljust(108, "\\0"))
try:
    keeper.sendall(b"\\2\\0\\0\\0S\\17")
    print(keeper.recv(99))
except ConnectionError:
    print(b"")
"""
    result = run("/usr/bin/python3", "-c", ask, user=65534, cwd="/", stdin=subprocess.DEVNULL)
    assert result.stdout == "b''\n"
    assert is_running(rank)
