"""Sessions under strain: dropped logins, silent hosts, floods and slow readers."""

import re
import signal
import subprocess
from pathlib import Path

import pytest

from harness import is_running, wait_until
from ssh_lab import descendants, environment, peak_memory_kib

both_ways = pytest.mark.parametrize("way", ["libssh", "system"])


@pytest.mark.parametrize("way", ["libssh", "system", "jump"])
def test_logins_dropped_by_maxstartups_are_retried_and_run_once(lab, way):
    port = lab.sshd("MaxStartups 3")
    lab.know_everywhere()
    route = f"HostName node2\nProxyJump node1:{port}" if way == "jump" else f"Port {port}"
    lab.configure(f"KexAlgorithms curve25519-sha256\nHost a*\n{route}\nHostName node1\n")
    env = environment(DDLAUNCH_SSH="system" if way == "jump" else way)  # which shares no hop
    lab.run("ddsh", "-t", "60", "-w", "a[10-21]", f"echo %h >>{lab.dir}/ran", env=env)
    assert sorted((lab.dir / "ran").read_text().split()) == [f"a{k}" for k in range(10, 22)]
    assert "drop connection" in (lab.dir / f"sshd-{port}.log").read_text()


@both_ways
def test_a_command_that_sounds_like_a_dropped_login_is_not_run_again(lab, way):
    words = "kex_exchange_identification: Connection closed by remote host"
    command = f"echo ran >>{lab.dir}/ran; echo {words} >&2; exit 255"
    result = lab.run("ddsh", "-w", "node1", command, status=255, env=environment(DDLAUNCH_SSH=way))
    assert (lab.dir / "ran").read_text() == "ran\n"
    assert f"node1: {words}" in result.stderr


@both_ways
def test_a_silent_host_times_out(lab, way):
    lab.cluster.cut("node2")
    lab.callback(lab.cluster.heal, "node2")
    env = environment(DDLAUNCH_SSH=way)
    result = lab.run("ddsh", "-t", "1", "-w", "node2", "true", status=255, env=env)
    assert ("no login within 1 s" if way == "libssh" else "timed out") in result.stderr


@both_ways
def test_a_connection_that_breaks_is_a_failure(lab, way):
    env = environment(DDLAUNCH_SSH=way)
    result = lab.run("ddsh", "-w", "node1", "kill -9 $PPID", status=255, env=env)
    words = "connection was lost" if way == "libssh" else "closed by remote|reset by peer"
    assert re.search(words, result.stderr)


@both_ways
def test_sessions_die_with_their_caller(lab, way):
    command = ["ddsh", "-w", "node[1-2]", "while echo up; do sleep 0.1; done"]
    process = lab.start(*command, stdout=subprocess.PIPE, env=environment(DDLAUNCH_SSH=way))
    process.stdout.readline()
    sessions = descendants(process.pid)
    assert len(sessions) == 2
    process.kill()
    wait_until(lambda: not any(map(is_running, sessions)), "the sessions' end")


def bytes_written(pid):
    return int(Path(f"/proc/{pid}/io").read_text().split("wchar:")[1].split()[0])


def test_a_slow_reader_loses_nothing_and_memory_stays_bounded(lab):
    lab.know_everywhere()
    lab.configure(f"Port {lab.sshd('RekeyLimit 8M')}\n")
    count, line = 600_000, b"x" * 99
    command = f"yes {line.decode()} | head -{count} | tee /dev/stderr; read <{lab.dir}/gate"
    lab.run("mkfifo", "gate")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    env = environment(DDLAUNCH_SSH="libssh")
    process = lab.start("ddsh", "-w", "node1", command, env=env, **options)
    expected = (b"node1: " + line + b"\n") * 1000
    for block in range(2 * count // 1000):
        assert process.stdout.read(len(expected)) == expected
        if block % 300 == 0:
            (session,) = descendants(process.pid)
            wait_until_still(session)
    assert max(map(peak_memory_kib, (process.pid, session))) < 40 << 10
    (lab.dir / "gate").write_text("\n")
    assert process.stdout.read() == b"" and process.wait() == 0


def wait_until_still(pid):
    counts = []
    wait_until(lambda: counts.append(bytes_written(pid)) or counts[-10:] == counts[-1:] * 10)


def test_a_signal_ends_a_run_whose_reader_has_stopped(lab):
    process = lab.start("ddsh", "-w", "node1", "yes", stdout=subprocess.PIPE)
    process.stdout.readline()
    wait_until_still(process.pid)
    process.terminate()
    assert wait_until(process.poll) == 128 + signal.SIGTERM
