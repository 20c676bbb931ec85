"""--sync and --pull. The project lies in the workstation's home, which no node can see."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import DEADLINE, run, wait_until
from launching import wait_until_gone
from numerics.kit import write_model, write_samples
from ssh_lab import descendants, peak_memory_kib

HOME = Path("~root").expanduser()
LIST = "find . -name .ddlaunch -prune -o ! -type d -print"


class Project:
    def __init__(self, lab):
        self.lab = lab
        self.dir = lab.cluster.home("ws") / "project"
        self.dir.mkdir()

    def write(self, files):
        for name, text in files.items():
            (self.dir / name).parent.mkdir(parents=True, exist_ok=True)
            (self.dir / name).write_text(text)

    def command(self, *words, hosts="node[1-2]"):
        return ["env", "-C", HOME / "project", "ddlaunch", "-w", hosts, "--sync", *words]

    def launch(self, *words, hosts="node[1-2]", **options):
        return self.lab.run(*self.command(*words, hosts=hosts), **options)

    def start(self, *words, **options):
        command = self.command(*words, **options)
        return self.lab.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def on(self, node):
        """The folder that --sync made there."""
        (folder,) = (self.lab.cluster.home(node) / ".ddlaunch" / "sync").iterdir()
        return folder

    def git(self, *words, where="."):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        run("git", *identity, *words, cwd=self.dir / where)


@pytest.fixture
def project(lab):
    return Project(lab)


def contents(folder):
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.read_text()
        for path in folder.rglob("*")
        if (path.is_symlink() or path.is_file())
        and ".ddlaunch" not in path.relative_to(folder).parts
    }


def test_the_job_runs_in_a_copy_of_the_directory(project):
    files = {"run.sh": "#!/bin/sh\ncat 'a b/é\n$(x).txt' link\n", "a b/é\n$(x).txt": "odd\n"}
    files |= {"empty": "", "-rf": "x" * 700_000}
    project.write(files)
    (project.dir / "run.sh").chmod(0o755)
    (project.dir / "link").symlink_to("a b/é\n$(x).txt")
    os.mkfifo(project.dir / "fifo")
    missing = project.lab.run(
        "env", "-C", HOME / "project", "ddlaunch", "-w", "node[1-2]", "./run.sh", status=125
    )
    assert re.search(r"node\[1-2\]: cannot enter .*--sync", missing.stderr)

    result = project.launch("./run.sh")
    assert sorted(result.stdout.splitlines()) == 2 * ["[node1:0] odd"] + 2 * ["[node2:1] odd"]
    assert re.search(r"synced to .*/project-\w+: 5 of 5 files sent \(700 kB\)", result.stderr)
    assert contents(project.on("node1")) == contents(project.on("node2")) == contents(project.dir)


@pytest.mark.parametrize("where", ["no repository", "a repository", "an ignored folder"])
def test_gitignore_is_honoured(project, where):
    kept = {".gitignore": "*.log\r\n!keep.log\r\n/data/\r\n", "keep.log": "", "src/data/a": ""}
    kept |= {"src/.gitignore": "**/tmp*\n", "lib/.gitignore": "own\n", "lib/code": ""}
    ignored = ["a.log", "data/x", "src/deep/tmp1", "src/__pycache__/a.pyc", "lib/own"]
    project.write(kept | dict.fromkeys(ignored, ""))
    project.git("init", "-q", where="lib")
    if where == "a repository":
        kept["tracked.log"] = ""
        project.write({"tracked.log": "", "deleted": ""})
        project.git("init", "-q")
        project.git("add", "-f", "tracked.log", "deleted")
        (project.dir / "deleted").unlink()
    elif where == "an ignored folder":
        project.write({"../.gitignore": "*\n"})
        project.git("init", "-q", where="..")
    result = project.launch("true", "--data=data/x", "src", hosts="node1")
    assert set(contents(project.on("node1"))) == set(kept)
    assert re.findall("does not send (.*?),", result.stderr) == ["data/x"]


def test_only_changes_are_sent(project):
    project.write({"same": "1", "edited": "1", "gone/file": "1", "a": "1", "b/c": "1", "tool": "1"})
    project.launch("sh", "-c", "echo mine >result")
    assert "0 of 6 files sent" in project.launch("true").stderr
    inode = (project.on("node1") / "same").stat().st_ino

    for name in ("gone", "b"):
        shutil.rmtree(project.dir / name)
    (project.dir / "a").unlink()
    stamp = (project.dir / "edited").stat().st_mtime_ns
    project.write({"same": "1", "edited": "2", "a/now a folder": "2", "b": "now a file"})
    os.utime(project.dir / "edited", ns=(stamp, stamp))
    (project.dir / "tool").chmod(0o755)
    assert re.search("4 of 5 files sent .*, 3 removed", project.launch("true").stderr)
    there = project.on("node1")
    assert contents(there) == contents(project.dir) | {"result": "mine\n"}
    assert (there / "same").stat().st_ino == inode
    assert os.access(there / "tool", os.X_OK) and not (there / "gone").exists()


def test_a_users_files_on_a_node_are_never_overwritten_or_removed(project):
    project.write({"train.py": "new", "same": "both", "extra": "new"})
    theirs = project.lab.cluster.home("node1") / "work"
    theirs.mkdir()
    before = {"train.py": "old", "same": "both", "notes": "mine"}
    for name, text in before.items():
        (theirs / name).write_text(text)
    result = project.launch("--workdir", "~/work", "touch", "ran", status=125)
    assert re.search("node1: --sync: .*/work has its own, different train.py,", result.stderr)
    assert contents(theirs) == before

    (theirs / "train.py").unlink()
    project.launch("--workdir", "~/work", "true")
    (theirs / "train.py").write_text("fix")
    assert "different train.py" in project.launch("--workdir=~/work", "true", status=125).stderr
    for name in ("train.py", "same", "extra"):
        (project.dir / name).unlink()
    project.launch("--workdir", "~/work", "true")
    assert contents(theirs) == before | {"train.py": "fix"}


def test_sync_does_not_write_through_a_link_on_the_node(project):
    home = project.lab.cluster.home("node1")
    project.launch("ln", "-s", HOME / ".ssh", "data", hosts="node1")
    project.write({"data/new": "x", "later": "y"})
    assert "cannot write data/new" in project.launch("true", hosts="node1", status=125).stderr
    assert not (home / ".ssh" / "new").exists()


def test_nodes_that_share_a_disk_get_one_copy(project):
    project.write({f"f{k}": str(k) for k in range(200)})
    shared = project.lab.dir / "shared"
    result = project.launch("--workdir", shared, "cat", "f199", hosts="node[1-3]")
    assert len(re.findall(r"node\d: synced .* 200 of 200", result.stderr)) == 1
    assert result.stdout.count("199") == 3
    assert contents(shared) == contents(project.dir)


def test_a_running_jobs_code_is_not_changed_under_it(project):
    project.write({"code": "1"})
    first = project.start(
        "sh", "-c", "echo up; until [ -e stop ]; do sleep 0.05; done", hosts="node1"
    )
    assert first.stdout.readline()
    project.launch("true", hosts="node1")
    project.write({"code": "2"})
    assert "another job is running" in project.launch("true", hosts="node1", status=125).stderr
    assert (project.on("node1") / "code").read_text() == "1"
    (project.on("node1") / "stop").touch()
    assert first.wait(DEADLINE) == 0
    assert project.launch("cat", "code", hosts="node1").stdout == "[node1:0] 2\n"


def test_a_node_that_comes_back_gets_the_snapshot_of_the_launch(project):
    project.write({"code": "at the launch\n"})
    script = """echo $(cat code) $PPID; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || exec sleep 600"""
    job = project.start("--max-restarts", "1", "sh", "-c", script)
    agents = {line[1:6]: int(line.split()[-1]) for line in (job.stdout.readline() for _ in "12")}
    project.write({"code": "edited since\n"})
    shutil.rmtree(project.on("node2"))
    os.kill(agents["node2"], signal.SIGKILL)
    out, err = job.communicate(timeout=DEADLINE)
    assert (job.returncode, out.count("at the launch")) == (0, 2), err


def test_too_much_is_refused_before_any_login(project):
    project.write({"small": "x", "weights/a": ""})
    os.truncate(project.dir / "weights" / "a", 50 * 10**9)
    result = project.launch("true", hosts="node1", status=125)
    assert (
        "holds 50 GB, and the limit is 1 GB. The largest parts are weights/ (50 GB)"
        in result.stderr
    )
    assert not (project.lab.cluster.home("node1") / ".ddlaunch").exists()
    os.truncate(project.dir / "weights" / "a", 2000)
    project.launch("--sync-limit", "2k", "true", hosts="node1", status=125)
    project.launch("--sync-limit", "2.1kB", "true", hosts="node1")
    assert "such as 500M" in project.launch("--sync-limit", "lots", "true", status=2).stderr


def test_a_full_disk_on_a_node_is_named_and_the_next_launch_recovers(project):
    disk = project.lab.dir / "disk"
    disk.mkdir()
    project.lab.mount("node1", "-t", "tmpfs", "-o", "size=256k", "tmpfs", disk)
    project.write({"a": "1", "big": "x" * 3_000_000, "c": "1"})
    result = project.launch("--workdir", disk, "true", hosts="node1", status=125)
    assert "node1: --sync: cannot write big: No space left" in result.stderr
    project.write({"a": "2", "big": "small"})
    result = project.launch("--workdir", disk, "sh", "-c", f"cat a; echo; {LIST}", hosts="node1")
    assert sorted(result.stdout.split()[1::2]) == ["./a", "./big", "./c", "2"]


@pytest.mark.parametrize("flag", [["--sync"], ["--pull", "out"]])
def test_the_flags_need_hosts(flag):
    assert f"{flag[0]} needs hosts" in run("ddlaunch", *flag, "true", status=2).stderr


def test_pull_merges_the_nodes_files_and_the_lowest_rank_wins(project):
    script = """mkdir -p out/deep; echo $RANK | tee out/deep/shard$RANK out/both one.txt
                ln -s deep out/latest; ln -s /etc out/absolute; ln -s ../.. out/up"""
    result = project.launch(
        "--pull", "./out/", "--pull", "one.txt", "sh", "-c", script, hosts="node3,node1"
    )
    shards = {"out/deep/shard0": "0\n", "out/deep/shard1": "1\n"}
    assert contents(project.dir) == shards | {
        "out/both": "0\n",
        "one.txt": "0\n",
        "out/latest": "deep",
    }
    assert "links that may lead elsewhere: out/absolute, out/up" in result.stderr

    again = project.launch("--pull", "out", "true", hosts="node3,node1").stderr
    assert "0 of 0 files sent" in again and "pulled" not in again


def test_pull_replaces_only_what_it_wrote_itself(project):
    project.write(
        {".gitignore": "out\n", "out/model": "precious", "out/same": "1", "out/notes": "n"}
    )
    script = "mkdir -p out; printf 1 >out/same; printf $0 | tee out/model out/log >out/edited"
    result = project.launch("--pull", "out", "sh", "-c", script, "first")
    assert "kept as out/model.~1~\n" in result.stderr
    project.write({"out/edited": "by me"})
    project.launch("--pull", "out", "sh", "-c", script, "second")
    expected = dict.fromkeys(["model", "log", "edited"], "second") | {"same": "1", "notes": "n"}
    expected |= {"model.~1~": "precious", "model.~2~": "first", "edited.~1~": "by me"}
    assert contents(project.dir / "out") == expected

    project.launch(
        "--pull", "out", "sh", "-c", "printf stale >out/log; touch -d 2001-01-01 out/log"
    )
    assert contents(project.dir / "out") == expected | {"log": "stale", "log.~1~": "second"}


def test_pulling_everything_leaves_what_was_edited_here_meanwhile(project):
    project.write({"code": "1", "dropped": "1"})
    script = "echo up; read go; [ -e result ] || echo raw >result"
    command = project.command("--pull", ".", "sh", "-c", script, hosts="node1")
    job = project.lab.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert job.stdout.readline()
    project.write({"code": "edited"})
    (project.dir / "dropped").unlink()
    job.stdin.close()
    assert job.wait(DEADLINE) == 0
    assert contents(project.dir) == {"code": "edited", "result": "raw\n"}

    project.write({"result": "annotated", ".gitignore": "result\n"})
    project.launch("--pull", ".", "true", hosts="node1")
    assert contents(project.dir) == {
        "code": "edited",
        "result": "annotated",
        ".gitignore": "result\n",
    }


def test_pull_does_not_write_through_a_link_here_and_brings_the_rest(project):
    project.write({".gitignore": "out\n", "mine/file": "mine", "out/keep": ""})
    (project.dir / "out" / "sub").symlink_to("../mine")
    script = "mkdir -p out/sub out/.git; echo x | tee out/sub/file out/z out/.git/config"
    result = project.launch("--pull", "out", "sh", "-c", script, hosts="node1", status=125)
    assert "cannot write out/sub/file" in result.stderr
    assert contents(project.dir / "mine") == {"file": "mine"}
    assert contents(project.dir / "out") == {"keep": "", "sub": "../mine", "z": "x\n"}


def test_pulled_files_that_look_like_a_repository_run_nothing_here(project):
    project.write({"train.py": ""})
    config = f"[core]\nrepositoryformatversion=0\nworktree=.\nfsmonitor=touch {project.dir}/ran #"
    make = "git init -q . && touch a && git add a && mv .git/* . && touch objects/a refs/a"
    project.launch("--pull", ".", "sh", "-c", f'{make}; echo "$0" >config', config, hosts="node1")
    assert "fsmonitor" in (project.dir / "config").read_text()
    project.write({"new.py": ""})
    project.launch("test", "-e", "new.py", hosts="node1")
    assert not (project.dir / "ran").exists()


def test_a_path_that_no_node_has_fails_a_job_that_succeeded(project):
    result = project.launch("--pull", "typo", "true", status=125)
    assert "no node supplied a file at typo" in result.stderr
    project.launch("--pull", "typo", "sh", "-c", "exit 7", status=7)


def test_pull_follows_a_failure(project):
    project.launch("--pull", "log", "sh", "-c", "echo why >log; exit 3", hosts="node1", status=3)
    assert (project.dir / "log").read_text() == "why\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_pull_follows_a_stop_and_brings_what_was_saved_on_the_way_out(project, number):
    script = "trap 'echo saved >ckpt; exit' TERM; echo up; while :; do sleep 0.05; done"
    job = project.start("--pull", "ckpt", "sh", "-c", script, hosts="node1")
    assert job.stdout.readline()
    job.send_signal(number)
    job.wait(DEADLINE)
    if number == signal.SIGKILL:
        wait_until((project.dir / "ckpt").exists)
    assert (project.dir / "ckpt").read_text() == "saved\n"


def test_pull_follows_the_loss_of_a_nodes_agent(project):
    script = "echo $RANK >shard$RANK; echo $PPID; exec sleep 600"
    job = project.start("--pull", ".", "sh", "-c", script)
    os.kill([int(job.stdout.readline().split()[1]) for _ in "12"][0], signal.SIGKILL)
    assert job.wait(DEADLINE) == 125
    assert contents(project.dir) == {"shard0": "0\n", "shard1": "1\n"}


def test_a_detached_job_is_pulled_by_the_time_that_stop_returns(project):
    script = "trap 'echo saved >ckpt; exit' TERM; touch up; while :; do sleep 0.05; done"
    project.launch("--detach", "--name=d", "--pull=ckpt", "sh", "-c", script, hosts="node1")
    wait_until((project.on("node1") / "up").exists)
    project.lab.run("ddlaunch", "stop", "d")
    assert (project.dir / "ckpt").read_text() == "saved\n"


def test_pull_on_a_shared_disk_changes_nothing(cluster):
    result = cluster.run("ddlaunch", "-w", "node[1-2]", "--pull=out", "sh", "-c", "echo 1 >out")
    assert (result.stderr, os.listdir(cluster.workdir)) == ("", ["out"])


def test_the_other_nodes_are_pulled_when_rank_0s_is_out_of_reach(project):
    flags = ["--node-timeout=1", "--connect-timeout=2", "--pull=out"]
    job = project.start(*flags, "sh", "-c", "echo $RANK >out; echo up; exec sleep 600")
    assert all(job.stdout.readline() for _ in "12")
    project.lab.callback(project.lab.cluster.heal, "node1")
    project.lab.cluster.cut("node1")
    assert "node1: --pull: " in job.communicate(timeout=DEADLINE)[1]
    assert (job.returncode, (project.dir / "out").read_text()) == (125, "1\n")


def test_many_small_files_are_pulled_whole_and_then_replaced(project):
    for version in ("old", "newer"):
        script = f"mkdir -p out; for n in $(seq 300); do echo {version} $n >out/$n; done"
        project.launch("--pull", "out", "sh", "-c", script, hosts="node1")
        assert contents(project.dir / "out") == {str(n): f"{version} {n}\n" for n in range(1, 301)}


def start_large_pull(project):
    """Returns once a part of the file has arrived."""
    script = "mkdir out; echo 1 >out/a; truncate -s 2G out/big"
    job = project.start("--pull", "out", "sh", "-c", script, hosts="node1")
    wait_until(lambda: (project.dir / "out" / "a").exists())
    wait_until(lambda: any(part.stat().st_size > 60e6 for part in project.dir.glob("out/.*.part")))
    return job


def test_a_large_pull_takes_little_memory_and_can_be_interrupted(project):
    job = start_large_pull(project)
    processes = descendants(job.pid)
    assert max(map(peak_memory_kib, processes)) < 30_000
    job.send_signal(signal.SIGINT)
    assert "--pull was interrupted" in job.communicate(timeout=DEADLINE)[1]
    assert job.returncode == 125
    wait_until_gone(*processes)
    assert os.listdir(project.dir / "out") == ["a"]


def test_a_pull_that_loses_its_connection_logs_in_again(project):
    job = start_large_pull(project)
    (project.on("node1") / "out" / "big").unlink()
    (project.on("node1") / "out" / "big").write_text("2")
    pids = run("ip", "netns", "pids", f"{project.lab.cluster.prefix}-node1").stdout.split()
    open_files = {pid: run("ls", "-l", f"/proc/{pid}/fd", status=None).stdout for pid in pids}
    (sender,) = [pid for pid, files in open_files.items() if "out/big" in files]
    os.kill(int(sender), signal.SIGKILL)
    assert job.wait(DEADLINE) == 0
    assert contents(project.dir / "out") == {"a": "1\n", "big": "2"}


@pytest.mark.skipif(not shutil.which("ddtrain"), reason="built without the trainer")
class TestDdtrain:
    TRAIN = ("ddtrain", "--data", "data.jsonl", "--batch", "4", "--threads", "1", "--out", "run1")

    def test_a_run_is_trained_pulled_resumed_and_built_on(self, project):
        write_model(project.dir / "model")
        write_samples(project.dir / "data.jsonl", 32)
        train = ("--pull", "run1", *self.TRAIN, "--model", "model")
        adapter = Path("run1/adapter_model.safetensors")

        def steps():
            lines = (project.dir / "run1" / "metrics.jsonl").read_text().splitlines()
            return [json.loads(line) for line in lines]

        project.launch(*train, "--steps", "3")
        first, weights = steps(), (project.dir / adapter).read_bytes()
        assert weights == (project.on("node2") / adapter).read_bytes()

        # Rank 0 is now on a node that has never seen the run.
        project.launch(*train, "--steps", "5", hosts="node3,node1")
        assert steps()[:3] == first and len(steps()) == 5
        assert weights != (project.dir / adapter).read_bytes()
        assert (project.dir / adapter).read_bytes() == (project.on("node3") / adapter).read_bytes()
        assert not list(project.dir.rglob("*~"))

        onward = ("--model", "model", "--steps", "1", "--init-adapter", "run1", "--out", "run2")
        project.launch("--pull", "run2", *self.TRAIN, *onward, hosts="node3,node1")
        assert (project.dir / "run2" / adapter.name).exists()

    def test_a_node_without_the_model_is_told_how_to_get_it(self, project):
        write_samples(project.dir / "data.jsonl", 32)
        for node in ("ws", "node1"):
            entry = project.lab.cluster.home(node) / "hf" / "hub" / "models--tiny--llama"
            write_model(entry / "snapshots" / ("0" * 40))
            (entry / "refs").mkdir()
            (entry / "refs" / "main").write_text("0" * 40)
        env = os.environ | {"HF_HOME": str(HOME / "hf")}
        result = project.launch(*self.TRAIN, "--model", "tiny/llama", env=env, status=None)
        assert result.returncode and "first cause: rank 1 on node2" in result.stderr
        assert "hf download tiny/llama" in result.stderr

    def test_a_node_without_ddtrain_is_told_how_to_get_it(self, project):
        folders = {folder for folder in os.get_exec_path() if shutil.which("ddtrain", path=folder)}
        for node in ("node1", "node2"):
            for folder in folders:
                project.lab.mount(node, "-t", "tmpfs", "tmpfs", folder)
        result = project.launch(*self.TRAIN, status=125)
        assert result.stderr.count("cannot find ddtrain") == 1
        assert "node[1-2]: cannot find ddtrain: install ddlaunch on the node" in result.stderr
