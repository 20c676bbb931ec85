"""Whole labelled lines, progress bars, files on the nodes, and floods."""

import contextlib
import os
import pty
import re
import signal
import subprocess
from pathlib import Path

from harness import run, wait_until
from launching import ANNOUNCE, parent_of, stopped, wait_until_gone

PYTHON = "/usr/bin/python3"
MIB = 1 << 20

# Numbered lines of 100 bytes, after the file "go" appears; then the file "done.RANK".
FLOOD = f"""{ANNOUNCE} >&2; until [ -e go ]; do sleep 0.01; done
    seq -f %099.0f "$0"; touch done.$RANK"""


def peak_memory(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def test_lines_are_whole_labelled_and_kept_apart(cluster):
    script = """
import os
rank = os.environ["RANK"].encode()
for _ in range(200):
    for piece in (rank * 3000, rank * 3000, b"\\n"):
        os.write(1, piece)
os.write(2, b"no line end " + rank)
"""
    flags = ["-w", "node[1-2]", "--nproc-per-node", "2"]
    result = cluster.run("ddlaunch", *flags, PYTHON, "-c", script)
    labels = ["[node1:0]", "[node1:1]", "[node2:2]", "[node2:3]"]
    lines = [f"{label} {str(rank) * 6000}" for rank, label in enumerate(labels)]
    assert sorted(result.stdout.splitlines()) == sorted(lines * 200)
    assert sorted(result.stderr.splitlines()) == [
        f"{x} no line end {i}" for i, x in enumerate(labels)
    ]


def test_a_lone_local_ranks_output_is_untouched():
    data = bytes(range(256)) * 1000
    assert run("ddlaunch", "cat", input=data, text=False).stdout == data


def test_a_bar_in_a_log_shows_its_last_state(cluster):
    result = cluster.run("ddlaunch", "-w", "node1", "printf", r"\r10%%\r50%%\r100%%\ndos\r\n")
    assert result.stdout == "[node1:0] 100%\n[node1:0] dos\n"


def test_a_bar_on_a_terminal_is_drawn_live_below_the_other_lines(launch, tmp_path):
    script = r"""await() { until [ -e $1 ]; do sleep 0.01; done; }
        if [ $RANK = 0 ]; then printf '\r10%%' >&2; await end; printf '\r100%%\n' >&2
        else await speak; echo news >&2; fi"""
    terminal, other_end = pty.openpty()
    os.set_blocking(terminal, False)
    job = launch("--nproc-per-node", 2, "sh", "-c", script, stdout=other_end, stderr=other_end)
    seen = bytearray()

    def shows(pattern):
        with contextlib.suppress(BlockingIOError):
            seen.extend(os.read(terminal, 65536))
        return re.search(pattern, re.sub(rb"\x1b\[\?7[lh]", b"", seen))

    wait_until(lambda: shows(rb":0\] 10%$"), "the bar")
    (tmp_path / "speak").touch()
    wait_until(lambda: shows(rb"10%\r\x1b\[K\S+:1\] news\r\n\S+:0\] 10%$"), "the bar, redrawn")
    (tmp_path / "end").touch()
    assert job.wait() == 0
    wait_until(lambda: shows(rb"\r\x1b\[K\S+:0\] 100%\r\n"), "its last state")
    assert b"10%" not in seen.partition(b"100%")[2]


def test_a_slow_reader_slows_the_ranks_and_loses_nothing(cluster, launch):
    count = 700_000  # more than the files hold
    job = launch("-w", "node[1-2]", "sh", "-c", FLOOD, count, on=cluster, stdout=subprocess.PIPE)
    ranks = job.ranks(2)
    ours = [job.process.pid, job.keeper, *map(parent_of, ranks)]
    (cluster.workdir / "go").touch()
    # Longer than agents wait for a reader that is away, which this one is not.
    run("sleep", "6")
    assert not list(cluster.workdir.glob("done.*"))
    expected = {b"[node1:0]": 1, b"[node2:1]": 1}
    for seen, line in enumerate(job.process.stdout):
        label, number = line.split()
        assert int(number) == expected[label]
        expected[label] += 1
        if seen == count:
            assert max(map(peak_memory, ours)) < 32 * MIB
    assert list(expected.values()) == [count + 1] * 2
    assert job.wait() == 0


def test_with_no_reader_the_files_rotate_and_the_gap_is_reported(cluster, launch):
    count = 800_000
    logs = "cat /tmp/ddlaunch_gap_*/attempt_0/0/stdout.log* | wc -c"
    job = launch("-w", "node1", "--name", "gap", "sh", "-c", FLOOD, count, on=cluster)
    agent = parent_of(job.ranks(1)[0])
    with stopped(job.keeper):
        (cluster.workdir / "go").touch()
        wait_until_gone(agent)
    assert job.wait() == 0
    assert 32 * MIB < int(cluster.on("node1", "sh", "-c", logs).stdout) <= 65 * MIB
    missing = int(re.search(r"(\d+) bytes of rank 0's stdout on node1 are missing", job.err)[1])
    lines = job.out.splitlines()
    shown = sum(len(line) - len("[node1:0] ") + 1 for line in lines)
    assert shown + missing in (100 * count, 100 * count + 1)  # a line cut by the gap gets an end
    assert int(lines[-1].split()[1]) == count


def test_a_closed_pipe_stops_the_job(launch):
    job = launch("sh", "-c", f"{ANNOUNCE} >&2; exec yes", stdout=subprocess.PIPE)
    job.process.stdout.read(10)
    job.process.stdout.close()
    assert job.wait() == 128 + signal.SIGPIPE
    wait_until_gone(*job.ranks(1))


def test_a_full_log_disk_loses_no_output(own_cluster):
    mount = "mkdir /tmp/small && mount -t tmpfs -o size=64k tmpfs /tmp/small"
    own_cluster.on("node1", "sh", "-c", mount)
    result = own_cluster.run("ddlaunch", "-w", "node1", "--log-dir", "/tmp/small", "seq", "900000")
    assert result.stdout == "".join(f"[node1:0] {i}\n" for i in range(1, 900001))
    assert "No space left on device" in result.stderr
