"""--image, and ddlaunch as an entrypoint, on real Docker engines."""

import contextlib
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest

from docker_lab import PYTHON_MOUNTS, Engine, add_gpu_devices, add_rdma, root_file_system
from harness import DEADLINE, TESTS, Cluster, run, wait_until
from launching import children_of, parent_of, wait_until_gone
from odd_text import check_a_launch
from slurm_lab import Slurm

ALL_REDUCE = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print("sum", int(total), "in a container:", not os.path.exists("/var/lib"))
dist.destroy_process_group()
"""
WAITER = ["sh", "-c", "trap 'echo got TERM' TERM; echo up; sleep 600 & wait"]


@pytest.fixture(scope="module")
def shared_hosts():
    """node1 has the container toolkit, node2 only an engine, and node3 no engine."""
    with Cluster(3) as cluster, contextlib.ExitStack() as stack:
        cluster.engines = []
        for node in ("node1", "node2"):
            enter = [cluster.script, "on", cluster.dir, node]
            engine = stack.enter_context(Engine(cluster.dir / node, enter, node == "node1"))
            cluster.on(node, "ln", "-s", engine.dir / "docker.sock", "/run/docker.sock")
            cluster.engines.append(engine)
        yield cluster


@pytest.fixture
def hosts(shared_hosts):
    shared_hosts.new_workdir()
    yield shared_hosts
    wait_until(lambda: not containers(shared_hosts), "the containers to go")


def containers(hosts):
    return [name for engine in hosts.engines for name in engine.containers()]


def in_image(hosts, nodes, *arguments, image="base", **options):
    return hosts.run("ddlaunch", "-w", nodes, "--image", image, *arguments, **options)


def with_gpus(hosts, inventory):
    """Flags that give the nodes the stand-in nvidia-smi."""
    folder = hosts.dir / "bin"  # which containers do not see
    folder.mkdir(exist_ok=True)
    shutil.copy(TESTS / "testbed" / "nvidia-smi", folder)
    return ["--env", f"PATH={folder}:/usr/bin", "--env", f"FAKE_GPUS={inventory}"]


@contextlib.contextmanager
def started(command, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes, **options) as process:
        deadline = threading.Timer(DEADLINE, process.kill)  # ends any read_until
        deadline.start()
        try:
            yield process
        finally:
            deadline.cancel()
            process.kill()


def read_until(process, text, count=1):
    seen = ""
    while seen.count(text) < count:
        line = process.stdout.readline()
        assert line, seen
        seen += line
    return seen


def test_two_hosts_all_reduce_in_containers(hosts):
    (hosts.workdir / "sum.py").write_text(ALL_REDUCE)
    mounts = [f"--docker-arg={mount}" for mount in PYTHON_MOUNTS]
    python = f"--env=PYTHON_EXEC={sys.executable}"
    result = in_image(hosts, "node[1-2]", *mounts, python, "sum.py")
    assert result.stdout.count("sum 3 in a container: True") == 2
    assert not containers(hosts)


def test_a_container_has_what_nccl_and_the_user_need(hosts):
    work = hosts.workdir / 'odd, "name": here'
    work.mkdir()
    script = 'cat; df -k /dev/shm; ls /sys/class/net; touch made "$HF_HOME/cached";'
    script += 'echo "$A $B $NCCL_DEBUG"'
    flags = ["--env=A=one two", "--docker-arg=--env=B=three", "sh", "-c", script]
    env = {**os.environ, "HF_HOME": str(hosts.workdir / "hf"), "NCCL_DEBUG": "WARN"}
    result = in_image(hosts, "node1", *flags, cwd=work, env=env, input="typed\n")
    assert "typed" in result.stdout and "one two three WARN" in result.stdout
    assert int(re.search(r"shm +(\d+)", result.stdout)[1]) > 1 << 20
    assert "eth0" in result.stdout  # the host's network
    assert (work / "made").exists() and (hosts.workdir / "hf/cached").exists()
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("words", "is_replaced"),
    [
        (["--volume={other}:{cache}/:ro"], True),
        (["-v", "{other}:{cache}"], True),
        (["--mount=type=bind,src={other},dst={cache}"], True),
        (["--volume={cache}:/elsewhere", "--env=A={other}:{cache}"], False),
    ],
)
def test_the_users_mount_replaces_ours_at_the_same_place(hosts, words, is_replaced):
    cache, other = hosts.workdir / "cache", hosts.workdir / "other"
    for folder in cache, other:
        (folder / f"in-{folder.name}").mkdir(parents=True)
    flags = [f"--docker-arg={word.format(cache=cache, other=other)}" for word in words]
    (hosts.workdir / "work").mkdir()
    command = [f"--env=HF_HOME={cache}", *flags, "ls", cache]
    listing = in_image(hosts, "node1", *command, cwd=hosts.workdir / "work").stdout
    assert listing.split()[1:] == ["in-other" if is_replaced else "in-cache"]


def test_text_stays_text(hosts):
    for seed in range(5):
        check_a_launch(
            f"image{seed}", hosts.workdir, lambda *words: in_image(hosts, "node1", *words)
        )


def test_locked_memory_is_unlimited_if_the_engine_allows_it(hosts):
    trial = ["run", "--rm", "--network=host", "--ulimit=memlock=-1", "base", "true"]
    is_allowed = hosts.engines[0].docker(*trial, status=None).returncode == 0
    assert ("unlimited" in in_image(hosts, "node1", "sh", "-c", "ulimit -l").stdout) == is_allowed


def test_docker_is_told_of_rdma_devices_and_of_the_chosen_gpus():
    with Cluster(1) as cluster:
        add_rdma(cluster, "node1")
        add_gpu_devices(cluster, "node1")
        enter = [cluster.script, "on", cluster.dir, "node1"]
        with Engine(cluster.dir / "node1", enter, True) as engine:
            flags = [f"--env=DOCKER_HOST={engine.host}", *with_gpus(cluster, "2 NVIDIA L40S")]
            flags += ["--env=CUDA_VISIBLE_DEVICES=0", "sh", "-c", "echo /dev/infiniband/* /dev/nv*"]
            assert in_image(cluster, "node1", *flags).stdout.split()[1:] == [
                *("/dev/infiniband/uverbs0", "/dev/nvidia-uvm", "/dev/nvidia1", "/dev/nvidiactl")
            ]


def test_a_log_folder_outside_the_working_directory_outlasts_the_container(hosts):
    (hosts.workdir / "inner").mkdir()
    flags = ["--log-dir=../logs", "sh", "-c", "echo kept"]
    in_image(hosts, "node1", *flags, cwd=hosts.workdir / "inner")
    [log] = hosts.workdir.glob("logs/*/attempt_0/0/stdout.log")
    assert log.read_text() == "kept\n"


def test_files_belong_to_the_user_and_a_missing_permission_is_named(hosts):
    def as_nobody(groups, **options):
        user = ["setpriv", "--reuid=65534", "--regid=65534", f"--groups={groups}"]
        place = [
            "env",
            "-C",
            hosts.workdir,
            "-u",
            "XDG_STATE_HOME",
            "-u",
            "TMPDIR",
            "-u",
            "HF_HOME",
        ]
        command = ["ddlaunch", "--image=base", "--no-python", "touch", "team/made"]
        return hosts.on("node1", *user, *place, f"HOME={hosts.workdir}", *command, **options)

    hosts.workdir.chmod(0o777)
    refused = as_nobody(65534, status=125).stderr
    assert (
        refused
        == "ddlaunch: node1: you may not use Docker here: ask to be added to the group docker\n"
    )
    (hosts.workdir / "team").mkdir()
    os.chown(hosts.workdir / "team", 0, 5299)
    (hosts.workdir / "team").chmod(0o770)
    groups = [(hosts.engines[0].dir / "docker.sock").stat().st_gid, *range(5000, 5300)]
    as_nobody(",".join(map(str, groups)))
    assert (hosts.workdir / "team/made").stat().st_uid == 65534


def test_a_failure_is_blamed_and_its_logs_outlast_the_container(hosts):
    script = "[ $RANK = 1 ] && { echo oops >&2; exit 9; }; exec sleep 600"
    said = in_image(hosts, "node[1-2]", "sh", "-c", script, status=9).stderr
    assert "first cause: rank 1 on node2 exited with code 9" in said
    assert (
        "oops"
        in hosts.on("node2", "grep", "-r", "oops", re.search(r"node2:(/\S+)", said)[1]).stdout
    )


def test_gpus_go_through_the_toolkit_and_its_absence_is_named(hosts):
    command = [
        *with_gpus(hosts, "4 NVIDIA L40S"),
        "sh",
        "-c",
        "echo $NVIDIA_VISIBLE_DEVICES/$CUDA_VISIBLE_DEVICES",
    ]
    assert in_image(hosts, "node1", *command).stdout.endswith(" all/\n")
    chosen = in_image(hosts, "node1", "--env=CUDA_VISIBLE_DEVICES=1,3", *command).stdout
    assert re.search(r" GPU-\w+-0001-[\w-]+,GPU-\w+-0003-[\w-]+/$", chosen)
    assert in_image(hosts, "node2", *command, status=125).stderr == (
        "ddlaunch: node2: Docker cannot give GPUs to containers: "
        "install the NVIDIA Container Toolkit\n"
    )


def test_a_missing_engine_or_client_is_named(hosts):
    [line] = in_image(hosts, "node3", "true", status=125).stderr.splitlines()
    assert "node3: the Docker engine is not running" in line
    command = [shutil.which("ddlaunch"), "--image=base", "true"]
    assert (
        "there is no docker on the PATH"
        in hosts.on("node3", "env", "PATH=/none", "TMPDIR=/tmp", *command, status=125).stderr
    )
    assert "needs --image" in run("ddlaunch", "--docker-arg=-x", "true", status=2).stderr
    assert "name of an image" in run("ddlaunch", "--image=--privileged", "true", status=2).stderr


def test_images_are_pulled_and_compared(hosts):
    (hosts.workdir / "layer.tar").write_bytes(root_file_system())
    registry = [
        sys.executable,
        shutil.copy(TESTS / "testbed/registry.py", hosts.workdir),
        hosts.workdir / "layer.tar",
    ]
    with contextlib.ExitStack() as stack:
        for node in ("node1", "node2"):
            read_until(
                stack.enter_context(started([hosts.script, "on", hosts.dir, node, *registry])),
                "ready",
            )
        hosts.engines[0].docker(
            "import",
            "-",
            "127.0.0.1:5000/other",
            input=root_file_system("/usr/bin/env"),
            text=False,
        )
        said = in_image(hosts, "node[1-2]", "true", image="127.0.0.1:5000/tiny").stderr
        assert said.count("pulling 127.0.0.1:5000/tiny") >= 2 and "differs" not in said
        absent = in_image(hosts, "node1", "true", image="127.0.0.1:5000/absent", status=125)
        assert re.search(
            r"cannot run the image \S+/absent: .*manifest unknown", absent.stderr.splitlines()[-1]
        )
    hosts.engines[1].docker("tag", "base", "127.0.0.1:5000/other")
    said = in_image(hosts, "node[1-2]", "/usr/bin/true", image="127.0.0.1:5000/other").stderr
    assert "the image 127.0.0.1:5000/other differs between nodes" in said
    assert len(set(re.findall(r"node\d: built \S+ contents (\w+)", said))) == 2


@pytest.mark.parametrize("victim", ["ddlaunch", "the node's agent"])
def test_no_container_outlives_its_job(hosts, victim):
    command = hosts.command("ddlaunch", "-w", "node[1-2]", "--image=base", *WAITER)
    with started(command, cwd=hosts.workdir) as job:
        read_until(job, "up", 2)
        assert len(containers(hosts)) == 2
        if victim == "ddlaunch":
            job.kill()
        else:
            pids = run("ip", "netns", "pids", f"{hosts.prefix}-node2").stdout.split()
            [client] = [pid for pid in pids if Path(f"/proc/{pid}/comm").read_text() == "docker\n"]
            os.kill(int(run("ps", "-o", "ppid=", client).stdout), signal.SIGKILL)
            assert "node2" in job.communicate(timeout=60)[0] and job.returncode == 125
        wait_until(lambda: not containers(hosts), "the containers to go")


@pytest.mark.parametrize(("victim", "status"), [("ddlaunch", 130), ("its agent", 125)])
def test_a_stop_does_not_wait_for_a_docker_run_that_hangs(tmp_path, launch, victim, status):
    client, pid = tmp_path / "docker", tmp_path / "pid"
    client.write_text(
        f"#!/bin/sh\n[ $1 = run ] || exit 0\ntrap '' INT TERM; echo $$ >{pid}; exec sleep 600\n"
    )
    client.chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    job = launch("--image=base", "--no-python", "true", env=env)
    hung = int(wait_until(lambda: pid.exists() and pid.read_text(), "docker run"))
    os.kill(job.process.pid if victim == "ddlaunch" else parent_of(hung), signal.SIGINT)
    assert job.process.wait(25) == status  # before ddlaunch gives up on the node
    wait_until_gone(hung)


def test_a_user_who_cannot_run_the_agent_is_refused_by_name(hosts):
    for flags in (["--docker-arg=--user=1234"], ["--docker-arg=-u", "--docker-arg=1234:5"]):
        said = in_image(hosts, "node1", *flags, "true", status=125).stderr
        assert "node1: the container must run as you or as root" in said
    local = ["ddlaunch", "--image=base", "--docker-arg=--user=1234", "--no-python", "true"]
    for mode, obstacle in ((0o700, "working directory"), (0o755, "folder for logs")):
        hosts.workdir.chmod(mode)
        said = hosts.on("node1", "env", "-C", hosts.workdir, *local, status=125).stderr
        assert obstacle in said and "the container must run as you or as root" in said
    assert in_image(hosts, "node1", "--docker-arg=--user=0:5", "id", "-g").stdout.endswith(" 5\n")


def test_a_container_runs_on_through_a_lost_ssh_connection(hosts, launch):
    script = "echo up; until [ -e go ]; do sleep 0.05; done; echo finished"
    job = launch("-w", "node1", "--image=base", "sh", "-c", script, on=hosts)
    job.wait_for("up")
    for connection in children_of(job.keeper):
        os.kill(connection, signal.SIGKILL)
    job.wait_for("connected again")
    (hosts.workdir / "go").touch()
    assert job.wait() == 0 and "finished" in job.out


def test_under_slurm_a_container_keeps_to_the_allocation_and_saves_when_preempted():
    with Slurm(kill_wait=1) as slurm, contextlib.ExitStack() as stack:
        enter = [
            "env",
            f"SL_NAME={slurm.prefix}",
            f"SL_DIR={slurm.env['SL_DIR']}",
            slurm.script,
            "on",
            "n1",
        ]
        engine = stack.enter_context(Engine(slurm.dir / "n1", enter, has_toolkit=True))
        slurm.env["DOCKER_HOST"] = engine.host
        (slurm.workdir / "rank").write_text(
            "trap 'echo got TERM' TERM; echo gpus $NVIDIA_VISIBLE_DEVICES cpus $(nproc)\n"
            "sleep 600 & wait; sleep 1; echo saved; [ $SLURM_RESTART_COUNT ] && sleep 600\n"
        )
        job = slurm.submit(
            "-w n1 --gres=gpu:2 -c1", "exec ddlaunch --nproc-per-node=1 --image=base sh rank"
        )
        slurm.wait_for_log("cpus")
        assert re.search(r"gpus GPU-\w+-0000-[\w-]+,GPU-\w+-0001-[\w-]+ cpus 1$", slurm.log(), re.M)
        slurm.preempt()
        slurm.hasten(job)
        slurm.wait_for_log("run 2 of")
        slurm.wait_for_log("cpus", 2)
        assert slurm.log().count("got TERM") == slurm.log().count("saved") == 1
        # These ranks outlast the signal, so Slurm kills all that it can see.
        slurm.run("scancel", job)
        wait_until(lambda: not engine.containers(), "the container to go")


@pytest.fixture(scope="module")
def entrypoint(shared_hosts):
    """The Dockerfile's image on both engines. Its builder has this build ready-made."""
    prefix = Path(shutil.which("ddlaunch")).parents[1]
    builder = io.BytesIO(root_file_system())
    with tarfile.open(fileobj=builder, mode="a") as tar:
        for name in ("bin/ddlaunch", "libexec/ddlaunch/ddagent"):
            tar.add(prefix / name, f"opt/ddlaunch/{name}")
    bases = ["--build-arg=BASE=base", "--build-arg=BUILDER=builder"]
    for engine in shared_hosts.engines:
        engine.load("builder", builder.getvalue())
        engine.docker("build", "--network=none", "-t", "ddlaunch", *bases, TESTS.parent)


@contextlib.contextmanager
def container(engine, *arguments):
    with started(["docker", "run", "--rm", "--name=one", *arguments], env=engine.env) as client:
        try:
            yield client
        finally:
            engine.docker("rm", "--force", "one", status=None)


@pytest.mark.usefixtures("entrypoint")
def test_entrypoints_join_by_variables_alone_and_all_reduce(hosts):
    (hosts.workdir / "sum.py").write_text(ALL_REDUCE)
    variables = [
        "PET_NNODES=2",
        "PET_RDZV_ENDPOINT=10.71.1.1:29400",
        f"PYTHON_EXEC={sys.executable}",
    ]
    flags = ["--network=host", "--shm-size=1g", f"--volume={hosts.workdir}:/work", *PYTHON_MOUNTS]
    flags += [f"--env={variable}" for variable in variables]
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(container(engine, *flags, "ddlaunch", "sum.py"))
            for engine in hosts.engines
        ]
        for job in jobs:
            said = job.communicate(timeout=120)[0]
            assert "sum 3 in a container: True" in said and "WARNING" not in said
            assert job.returncode == 0


@pytest.mark.usefixtures("entrypoint")
def test_as_pid_1_it_reaps_stops_and_passes_on_the_status(hosts):
    engine, flags = hosts.engines[0], ["--network=host", "--shm-size=1g"]
    engine.docker("run", "--rm", *flags, "ddlaunch", "sh", "-c", "exit 42", status=42)
    with container(engine, *flags, "ddlaunch", *WAITER) as job:
        read_until(job, "up")
        orphan = engine.docker(
            "exec", "one", "sh", "-c", "sleep 0.2 >/dev/null & echo $!"
        ).stdout.strip()
        wait_until(
            lambda: engine.docker("exec", "one", "ls", f"/proc/{orphan}", status=None).returncode
        )
        engine.docker("stop", "--time=100", "one")
        assert "got TERM" in job.communicate(timeout=60)[0] and job.returncode == 143


@pytest.mark.usefixtures("entrypoint")
def test_dockers_default_shm_and_bridge_are_warned_of(hosts):
    engine = hosts.engines[0]
    engine.docker("network", "create", "--subnet=172.18.0.0/16", "lonely")
    with container(engine, "--network=lonely", "ddlaunch", "--nnodes=2", "true") as job:
        said = read_until(job, "Docker bridge")
    engine.docker("network", "rm", "lonely")
    assert "/dev/shm has only 64 MB" in said and "172.18.0.2, is on a Docker bridge" in said


def test_sync_and_pull_work_with_an_image(hosts):
    (hosts.workdir / "input").write_text("sent\n")
    script = "cat input >out; echo $PWD"
    result = in_image(hosts, "node1", "--sync", "--pull=out", "sh", "-c", script)
    assert "/.ddlaunch/sync/" in result.stdout
    assert (hosts.workdir / "out").read_text() == "sent\n"


def test_the_doctor_examines_the_image_and_not_the_host(hosts):
    result = hosts.run("ddlaunch", "doctor", "-w", "node[1-2]", "--image", "base")
    assert re.search(r"ok +firewall +node\[1-2\]: free ports are open", result.stdout)
    assert re.search(r"ok +torch +node\[1-2\]: none", result.stdout)
