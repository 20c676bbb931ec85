"""The one first cause, and that no process is left behind."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import is_running, run, wait_until
from launching import ANNOUNCE, SLEEPER, parent_of, wait_until_gone

# Besides itself, each rank leaves a child and a setsid grandchild whose parent has gone.
FAMILY = [
    "sh",
    "-c",
    f"sleep 600 & echo kin=$!; (setsid sleep 600 & echo kin=$!); {ANNOUNCE}; exec sleep 600",
]
GLOO_ERROR = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"


def whole_job(job, count):
    """The pids of the ranks, of their kin, of the agents and guards, and of the keeper."""
    ranks = job.ranks(count)
    agents = {parent_of(rank) for rank in ranks}
    kin = [int(pid) for pid in job.wait_for(r"kin=(\d+)\n", 2 * count)]
    return ranks, [*ranks, *kin, *agents, *map(parent_of, agents), job.keeper]


def test_the_failing_rank_is_named_with_its_last_words_and_status(cluster):
    script = '[ $RANK = 3 ] && { seq 100 >&2; echo "bad batch" >&2; exit 7; }; exec sleep 600'
    flags = ["-w", "node[1-3]", "--nproc-per-node", "2"]
    lines = cluster.run("ddlaunch", *flags, "sh", "-c", script, status=7).stderr.splitlines()
    assert lines[-1] == "ddlaunch: first cause: rank 3 on node2 exited with code 7"
    assert lines[-4:-2] == ["ddlaunch:   | 100", "ddlaunch:   | bad batch"]
    folder = re.fullmatch(r"ddlaunch: its logs: node2:(\S+)", lines[-2])[1]
    assert cluster.on("node2", "cat", f"{folder}/stderr.log").stdout.endswith("100\nbad batch\n")


def test_a_segfault_is_named_once_with_its_host_and_global_rank(cluster):
    script = "[ $RANK != 5 ] || { echo oops >&2; kill -SEGV $$; }; exec sleep 600"
    flags = ["-w", "node[1-2]", "--nproc-per-node", "4"]
    errors = cluster.run("ddlaunch", *flags, "sh", "-c", script, status=139).stderr
    assert errors.startswith("[node2:5] oops\n") and errors.count("first cause") == 1
    assert errors.endswith("first cause: rank 5 on node2 was killed by signal 11 (SIGSEGV)\n")


def test_a_signal_is_named():
    result = run("ddlaunch", "sh", "-c", "kill -SEGV $$", status=139)
    assert result.stderr.endswith("was killed by signal 11 (SIGSEGV)\n")


def test_a_program_that_cannot_be_executed_is_named(tmp_path):
    (tmp_path / "job").write_text("#!/no/such/shell\n")
    (tmp_path / "job").chmod(0o755)
    assert "cannot run ./job" in run("ddlaunch", "./job", cwd=tmp_path, status=127).stderr


def survivor_exits_first(tmp_path, culprit, status):
    """Rank 0 reports a lost peer and is gone before rank 1, the cause, has finished dying."""
    script = f"""
        if [ $RANK = 0 ]; then
            until [ -e failing ]; do sleep 0.01; done
            echo $$ > survivor; echo '{GLOO_ERROR}' >&2; exit 1
        fi
        await_survivor() {{
            touch failing
            until [ -s survivor ] && ! kill -0 $(cat survivor) 2>/dev/null; do sleep 0.01; done
        }}
        {culprit}"""
    flags = ["--nproc-per-node", "2"]
    return run("ddlaunch", *flags, "sh", "-c", script, cwd=tmp_path, status=status).stderr


def test_a_survivor_that_exits_first_is_not_blamed(tmp_path):
    errors = survivor_exits_first(tmp_path, "await_survivor; exit 5", 5)
    assert re.search(r"first cause: rank 1 on \S+ exited with code 5\n$", errors)


def test_a_rank_that_raised_and_then_hung_is_blamed(tmp_path):
    culprit = "echo 'Traceback (most recent call last):' >&2; await_survivor; exec sleep 600"
    assert re.search(
        "first cause: rank 1 .* raised an error", survivor_exits_first(tmp_path, culprit, 1)
    )


def test_a_rank_that_left_early_is_blamed(tmp_path):
    errors = survivor_exits_first(tmp_path, "await_survivor; exit 0", 1)
    assert re.search("first cause: rank 1 .* exited with code 0 while", errors)


def test_survivors_get_term_once_and_time_to_save(launch, tmp_path):
    save = "trap 'echo term; n=$((n + 1))' TERM; n=0"
    script = (
        f"{save}; {ANNOUNCE}; until [ -e saved ]; do sleep 0.01; done 2>&-; echo terms=$n; exit 3"
    )
    job = launch("--nproc-per-node", 2, "sh", "-c", script)
    os.kill(job.ranks(2)[1], signal.SIGKILL)
    job.wait_for("waiting up to 30 s")
    (tmp_path / "saved").touch()
    assert job.wait() == 137
    assert "terms=1\n" in job.out
    assert re.search(r"first cause: rank 1 .*SIGKILL", job.last_line)


def test_a_rank_that_ignores_term_is_killed_after_the_shutdown_timeout(launch):
    script = f"trap '' TERM; {ANNOUNCE}; exec sleep 600"
    job = launch("--nproc-per-node", 2, "--shutdown-timeout", 0.3, "sh", "-c", script)
    ranks = job.ranks(2)
    os.kill(ranks[0], signal.SIGUSR1)
    assert job.wait() == 128 + signal.SIGUSR1
    assert not is_running(ranks[1])
    assert "killing what still runs" in job.err


def test_a_second_ctrl_c_does_not_wait(cluster, launch):
    script = f"trap '' TERM; {ANNOUNCE}; exec sleep 600"
    job = launch("-w", "node[1-2]", "--shutdown-timeout", 600, "sh", "-c", script, on=cluster)
    ranks = job.ranks(2)
    job.signal(signal.SIGINT)
    job.wait_for("waiting up to 600 s")
    job.signal(signal.SIGINT)
    assert job.wait() == 130
    wait_until_gone(*ranks)


FAULTS = {
    "a crash": (lambda job, ranks: os.kill(ranks[1], signal.SIGKILL), 137),
    "Ctrl-C": (lambda job, ranks: os.killpg(job.process.pid, signal.SIGINT), 130),
    "TERM": (lambda job, ranks: job.signal(signal.SIGTERM), 143),
    "kill -9 of ddlaunch": (lambda job, ranks: os.killpg(job.process.pid, signal.SIGKILL), -9),
    "kill -9 of an agent": (lambda job, ranks: os.kill(parent_of(ranks[1]), signal.SIGKILL), 125),
    "kill -9 of the first": (lambda job, ranks: os.kill(parent_of(ranks[0]), signal.SIGKILL), 125),
    "kill -9 of a guard": (lambda job, ranks: os.kill(parent_of(parent_of(ranks[1])), 9), 125),
    "TERM to an agent": (lambda job, ranks: os.kill(parent_of(ranks[1]), signal.SIGTERM), 125),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("where", ["ssh", "local"])
def test_no_process_is_left_behind(request, launch, where, fault):
    if where == "ssh":
        job = launch("-w", "node[1-2]", *FAMILY, on=request.getfixturevalue("cluster"))
    else:
        job = launch("--nproc-per-node", 2, *FAMILY)
    ranks, everything = whole_job(job, 2)
    inject, status = FAULTS[fault]
    inject(job, ranks)
    assert job.wait() == status
    wait_until_gone(*everything)
    if status == 125 and where == "ssh":
        assert f"first cause: node{1 if 'first' in fault else 2}" in job.last_line


def test_what_a_finished_job_leaves_running_is_ended(launch):
    job = launch("sh", "-c", "(setsid sleep 600 & echo kin=$!)")
    assert job.wait() == 0
    assert not is_running(int(job.wait_for(r"kin=(\d+)")[0]))


@pytest.mark.parametrize("node", ["node1", "node2"])
def test_a_silent_host_is_named_and_ends_the_job(own_cluster, launch, node):
    job = launch("-w", "node[1-3]", "--node-timeout", 3, *SLEEPER, on=own_cluster)
    ranks = job.ranks(3)
    own_cluster.cut(node)
    assert job.wait() == 125
    assert re.search(f"{node}: silent for 3 s|no word from {node} for 3 s", job.err)
    assert f"first cause: {node}" in job.last_line
    wait_until_gone(*ranks)  # the silent host's too, by its own deadline


@pytest.fixture
def memory_limit():
    """A new cgroup below ours with little memory, as the file that a process joins it by."""
    if os.geteuid() != 0:
        pytest.skip("needs root, to make a cgroup")
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    is_v1 = "memory" in groups
    parent = f"/sys/fs/cgroup/memory{groups['memory']}" if is_v1 else f"/sys/fs/cgroup{groups['']}"
    group = Path(parent) / f"ddlaunch-test-{os.getpid()}"
    group.mkdir()
    try:
        limit = group / ("memory.limit_in_bytes" if is_v1 else "memory.max")
        if not limit.exists():
            pytest.skip("needs a cgroup that delegates the memory controller")
        limit.write_text(str(100 << 20))
        for swap in group.glob("memory.swap.max" if not is_v1 else "memory.swappiness"):
            swap.write_text("0")
        yield group / "cgroup.procs"
        wait_until(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
    finally:
        group.rmdir()


def test_an_out_of_memory_kill_is_named(memory_limit):
    hog = "import os, time; time.sleep(600) if os.environ['RANK'] == '0' else b'x' * (1 << 30)"
    enter = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', memory_limit]
    flags = ["--nproc-per-node", "2"]
    result = run(*enter, "ddlaunch", *flags, "/usr/bin/python3", "-c", hog, status=137)
    assert re.search(r"first cause: rank 1 on \S+ was killed: out of host memory\n$", result.stderr)
