"""What ranks are given: their places, their arguments, their environment and their Python."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import TESTS, run
from launching import SLEEPER, parent_of

DUMP = "import json, os, sys; print(json.dumps([dict(os.environ), sys.argv, sys.executable]))"
PYTHON = "/usr/bin/python3"
GPUS = "FAKE_GPUS='3 NVIDIA A40'"


def dumps(result):
    """Each rank's environment, arguments and interpreter, in rank order."""
    rows = [json.loads(line[line.index("[{") :]) for line in result.stdout.splitlines()]
    return sorted(rows, key=lambda row: int(row[0]["RANK"]))


def environments(cluster, *flags, **variables):
    env = os.environ | variables
    return [row[0] for row in dumps(cluster.run("ddlaunch", *flags, PYTHON, "-c", DUMP, env=env))]


def column(rows, name):
    return [row.get(name) for row in rows]


SPLIT = "1 A100, mig=3g.20gb+2g.10gb"
MIG_NODES = {
    "a new driver": (f"driver 570.1; {SPLIT}", [], ["MIG-00,MIG-01"] * 2, "before version 2.31"),
    "an old driver": (SPLIT, [], ["MIG-00"], "using 1 of 2"),
    "one each": (SPLIT, ["--virtual-local-rank"], ["MIG-00", "MIG-01"], "2.31"),
    "divided": ("driver 570.1; 1 A100, mig=1c.3g.20gb+2c.3g.20gb", [], ["MIG-00"], "using 1 of 2"),
    "whole ones too": (f"{SPLIT}; 2 A100", [], ["GPU-0001,GPU-0002"] * 2, "leaving out"),
    "one left out": (f"{SPLIT}; 2 A100", ["--exclude=node1:0"], ["GPU-0002"], "leaving out"),
    "named": (f"{SPLIT}; 2 A100", ["--env=CUDA_VISIBLE_DEVICES=MIG-01"], ["MIG-01"], ""),
    "no instances": ("2 A100, mig=", [], [""], "have no instances"),
}


@pytest.mark.parametrize("case", MIG_NODES)
def test_mig_instances_count_as_cuda_shows_them(cluster, case):
    gpus, flags, visible, notice = MIG_NODES[case]
    setup = f"--setup=PATH={TESTS}/testbed:$PATH"
    flags = ["-wnode1", setup, f"--env=FAKE_GPUS={gpus}", *flags]
    result = cluster.run("ddlaunch", *flags, PYTHON, "-c", DUMP)
    seen = [row[0].get("CUDA_VISIBLE_DEVICES", "") for row in dumps(result)]
    assert [re.sub(r"(MIG-..|GPU-(?=\w+-(\w+)))[^,]*", r"\1\2", each) for each in seen] == visible
    assert notice in result.stderr


def test_uneven_slots_give_ranks_in_host_order(cluster):
    (cluster.workdir / "hosts").write_text("node3 slots=2\nnode1\nnode2 slots=3 COLOUR=red\n")
    rows = environments(cluster, "-H", "hosts")
    assert column(rows, "DDLAUNCH_HOST") == ["node3"] * 2 + ["node1"] + ["node2"] * 3
    assert column(rows, "RANK") == column(rows, "ROLE_RANK") == list("012345")
    assert column(rows, "LOCAL_RANK") == list("010012")
    assert column(rows, "GROUP_RANK") == list("001222")
    assert column(rows, "LOCAL_WORLD_SIZE") == list("221333")
    assert column(rows, "OMP_NUM_THREADS") == ["1", "1", None, "1", "1", "1"]
    assert column(rows, "COLOUR") == [None] * 3 + ["red"] * 3
    assert set(column(rows, "WORLD_SIZE")) == {"6"}
    assert set(column(rows, "MASTER_ADDR")) == {"10.71.1.3"}


def test_w_and_x_narrow_a_host_file(cluster):
    (cluster.workdir / "hosts").write_text("node[1-3] slots=2\n")
    rows = environments(cluster, "-H", "hosts", "-w", "node[2-3]", "-x", "node2")
    assert column(rows, "DDLAUNCH_HOST") == ["node3", "node3"]


def test_with_no_hosts_ranks_run_here_on_loopback_alone(launch):
    script = 'echo "port=$MASTER_PORT addr=$MASTER_ADDR"; exec sleep 600'
    job = launch("--nproc-per-node", 2, "sh", "-c", script)
    port, address = job.wait_for(r"port=(\d+) addr=(\S+)\n", 2)[0]
    tables = Path("/proc/net/tcp").read_text() + Path("/proc/net/tcp6").read_text()
    listening = re.findall(rf"(\w+):{int(port):04X} 0+:0000 0A", tables)
    assert (address, listening) == ("127.0.0.1", ["0100007F"])


def test_arguments_and_variables_arrive_byte_for_byte(cluster):
    odd = [
        "",
        " a  b ",
        "$HOME `id` $(id) ${local_rank}",
        "'\"\\\n*;!#~",
        "é한😀",
        "\udcff\udcfe",
        "-x",
    ]
    flags = [word for i, text in enumerate(odd) for word in ("--env", f"V{i}={text}")]
    result = cluster.run("ddlaunch", "-w", "node2", *flags, PYTHON, "-c", DUMP, *odd)
    [(env, argv, _)] = dumps(result)
    assert argv[1:] == odd
    assert [env[f"V{i}"] for i in range(len(odd))] == odd


def test_only_the_stated_variables_travel(cluster):
    travelling = {"NCCL_DEBUG": "INFO", "TORCH_LOGS": "x", "HF_HUB_CACHE": str(cluster.workdir)}
    staying = {
        "HF_TOKEN": "t",
        "NCCL_IB_HCA": "mlx5_0",
        "NCCL_API_TOKEN": "t",
        "TORCH_CUDA_ARCH_LIST": "8.0",
        "CUDA_VISIBLE_DEVICES": "3",
        "HF_DATASETS_CACHE": "/no/such/place",
    }
    own = {"NCCL_SOCKET_IFNAME": "wlan0", "ASKED": "for"}
    [env] = environments(cluster, "-w", "node1", "--env", "ASKED", **travelling, **staying, **own)
    assert {name: env.get(name) for name in travelling} == travelling
    assert not set(staying) & set(env)
    assert (env["ASKED"], env["NCCL_SOCKET_IFNAME"]) == ("for", "=lo")


def test_a_secret_is_in_no_argv_and_no_log(cluster, launch):
    secret = os.urandom(12).hex()
    env = os.environ | {"HF_TOKEN": secret}
    flags = ["-w", "node[1-2]", "--env", "HF_TOKEN", "--log-dir", cluster.workdir / "logs"]
    flags += [f"--env=OTHER={secret}", "--setup", f"export THIRD={secret}"]
    job = launch(*flags, *SLEEPER, on=cluster, env=env)
    rank = job.ranks(2)[1]
    assert secret.encode() in Path(f"/proc/{rank}/environ").read_bytes()
    assert secret not in run("ps", "-eww", "-o", "args").stdout
    plan = cluster.run("ddlaunch", "--dry-run", *flags, "true", env=env).stdout
    assert "HF_TOKEN=****" in plan
    job.signal(2)
    job.wait()
    folders = [cluster.workdir / "logs", os.environ["XDG_STATE_HOME"]]
    run("grep", "-r", secret, *folders, status=1)
    assert secret not in job.out + job.err + plan


def test_the_working_directory_is_the_same_unless_told(cluster):
    (cluster.workdir / "hosts").write_text("node1\nnode2 workdir=/usr\n")
    lines = cluster.run("ddlaunch", "-H", "hosts", "pwd").stdout.splitlines()
    assert sorted(lines) == [f"[node1:0] {cluster.workdir}", "[node2:1] /usr"]
    lines = cluster.run("ddlaunch", "-H", "hosts", "--workdir", "/etc", "pwd").stdout.splitlines()
    assert sorted(lines) == ["[node1:0] /etc", "[node2:1] /usr"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workdir", "/no/where", "true"], "cannot enter the working directory /no/where"),
        (["nosuch"], "cannot find nosuch"),
        (["nosuch.py"], "cannot read nosuch.py"),
        (["--setup", "echo no env >&2; false", "true"], "--setup ended with status 1: no env"),
    ],
)
def test_what_is_missing_is_said_once_before_any_rank_starts(cluster, arguments, message):
    result = cluster.run("ddlaunch", "-w", "node[1-3]", *arguments, status=125)
    assert result.stderr.count("\n") == 1
    assert result.stderr.startswith(f"ddlaunch: node[1-3]: {message}")


def test_a_host_that_cannot_be_reached_starts_nothing(cluster):
    (cluster.workdir / "hosts").write_text("node1\nnode2 port=1\n")
    result = cluster.run("ddlaunch", "-H", "hosts", "touch", "ran", status=125)
    assert re.search("node2: .*refused", result.stderr)
    assert not (cluster.workdir / "ran").exists()


def test_ranks_get_the_callers_python(cluster):
    (cluster.workdir / "dump.py").write_text(DUMP)
    venv = str(Path(sys.executable).parents[1])
    result = cluster.run(
        "ddlaunch", "-w", "node1", "dump.py", env=os.environ | {"VIRTUAL_ENV": venv}
    )
    [(env, _, python)] = dumps(result)
    assert (python, env["VIRTUAL_ENV"], result.stderr) == (f"{venv}/bin/python3", venv, "")


def test_a_node_without_the_callers_python_says_which_it_uses(cluster, tmp_path):
    (cluster.workdir / "dump.py").write_text(DUMP)
    (tmp_path / "python3").symlink_to(PYTHON)  # the hosts have a /tmp of their own
    path = f"{tmp_path}:{Path(shutil.which('ddlaunch')).parent}:/usr/bin:/bin"
    result = cluster.run("env", f"PATH={path}", "ddlaunch", "-w", "node[1-2]", "dump.py")
    assert [row[2] for row in dumps(result)] == [PYTHON, PYTHON]
    assert f"using {PYTHON}, not your {tmp_path}/python3" in result.stderr


def test_setup_chooses_the_python_and_may_be_noisy(cluster):
    (cluster.workdir / "dump.py").write_text(DUMP)
    run(PYTHON, "-m", "venv", "--without-pip", cluster.workdir / "other env")
    setup = "echo noise; . 'other env/bin/activate'; export FROM_SETUP=$(hostname)"
    rows = dumps(cluster.run("ddlaunch", "-w", "node[1-2]", "--setup", setup, "dump.py"))
    assert {row[2] for row in rows} == {str(cluster.workdir / "other env/bin/python3")}
    assert [row[0]["FROM_SETUP"] for row in rows] == ["node1", "node2"]


def test_several_setups_run_in_turn_until_one_fails():
    setups = ["--setup=export A=1 # first", "--setup=", "--setup=export B=$A-2"]
    assert run("ddlaunch", *setups, "sh", "-c", "echo $A $B").stdout == "1 1-2\n"
    assert "status 1" in run("ddlaunch", "--setup=false", *setups, "true", status=125).stderr


def test_logs_go_to_the_jobs_tmpdir_or_below_the_nodes_home(cluster):
    def folder(flag):
        command = ["ddlaunch", "-wnode1", flag, "printenv", "TORCHELASTIC_ERROR_FILE"]
        return Path(cluster.run(*command).stdout.split()[1]).parents[3]

    assert folder(f"--env=TMPDIR={cluster.workdir}") == cluster.workdir
    assert folder("--env=TMPDIR=/no/where") == Path("/tmp")
    assert folder("--log-dir=~/logs") == Path(cluster.on("node1", "pwd").stdout.strip(), "logs")


def test_notices_of_the_preparation_come_before_the_ranks_output(cluster):
    script = "exec ddlaunch -wnode1 --env=NCCL_SOCKET_IFNAME=none echo hello 2>&1"
    notice, output = cluster.run("sh", "-c", script).stdout.splitlines()
    assert "names none of the interfaces" in notice and output == "[node1:0] hello"


def test_setup_finds_the_conda_function_that_only_interactive_shells_have(own_cluster):
    hook = own_cluster.home("node1") / "miniconda3/etc/profile.d/conda.sh"
    hook.parent.mkdir(parents=True)
    hook.write_text('conda() { export CONDA_DEFAULT_ENV="$2"; }\n')
    [env] = environments(own_cluster, "-w", "node1", "--setup", "conda activate x")
    assert env["CONDA_DEFAULT_ENV"] == "x"


def test_there_is_one_rank_for_each_visible_gpu(cluster):
    (cluster.workdir / "bin").mkdir()
    shutil.copy(TESTS / "testbed/nvidia-smi", cluster.workdir / "bin")
    (cluster.workdir / "hosts").write_text(f"node1 {GPUS}\nnode2 gpus=1,2 {GPUS}\n")
    rows = environments(cluster, "-H", "hosts", PATH=f"{cluster.workdir}/bin:{os.environ['PATH']}")
    assert column(rows, "LOCAL_WORLD_SIZE") == list("33322")
    assert column(rows, "CUDA_VISIBLE_DEVICES") == [None] * 3 + ["1,2"] * 2
    assert set(column(rows, "CUDA_DEVICE_ORDER")) == {"PCI_BUS_ID"}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_ranks_share_out_the_cores_that_they_were_given():
    show = [PYTHON, "-c", "import os; print(sorted(os.sched_getaffinity(0)))"]
    allowed = os.sched_getaffinity(0)
    lines = run("ddlaunch", "--nproc-per-node", "2", *show).stdout.splitlines()
    first, second = (set(json.loads(line)) for line in lines)
    assert first | second == allowed
    assert not first & second or len(allowed) == 2  # two threads of one core are not split
    one = str(max(allowed))
    lines = run("taskset", "-c", one, "ddlaunch", "--nproc-per-node", "2", *show).stdout.split()
    assert lines == [f"[{one}]"] * 2


def test_the_agent_is_one_small_static_file(launch):
    agent = parent_of(launch(*SLEEPER).ranks(1)[0])
    program = os.readlink(f"/proc/{agent}/exe")
    assert os.path.getsize(program) < 5 << 20
    assert subprocess.run(["ldd", program], capture_output=True).returncode != 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no program"),
        (["--nproc-per-node", "0", "true"], "--nproc-per-node: '0' is not a whole number"),
        (["--nosuch", "true"], "no flag --nosuch"),
        (["--env", "NO_SUCH_VARIABLE", "true"], "no such variable"),
        (["-H", "/no/such/file", "true"], "/no/such/file"),
        (["-w", "a,b", "--nnodes", "3", "true"], "needs 3 hosts"),
        (["--num_gpus=2", "true"], "no flag --num-gpus; use --nproc-per-node"),
        (["--include", "localhost:0,1", "true"], "use CUDA_VISIBLE_DEVICES"),
        (["-H", "a,b", "true"], "a list of hosts goes after -w"),
        (["-w", "^hosts", "true"], "a host file goes after -H"),
        (["-w", "a,b", "--nnodes=2", "--spares=1", "true"], "there are 1 besides spares"),
        (["--docker-arg", "-v /a:/b", "true"], "join -v and its value with ="),
        (["--image=a", "--docker-arg=-itd", "true"], "leave out --docker-arg -itd"),
        (["--image=a", "--docker-arg=--entrypoint=sh", "true"], "runs ddlaunch's agent"),
        (["--name", "../x", "true"], "--name takes"),
        (["--node-timeout=0", "true"], "must be above 0"),
        (["--save-before=60", "true"], "it needs a Slurm job"),
    ],
)
def test_a_wrong_command_line_exits_with_2(arguments, message):
    assert message in run("ddlaunch", *arguments, status=2).stderr


@pytest.mark.parametrize(
    ("command", "status", "advice"),
    [
        (["echo a b"], 125, "leave out the quotes"),
        (["A=1", "true"], 125, "goes after --env"),
        (["--nproc-per-node=2", "doctor"], 125, "own commands go before the flags"),
        (["./torchrun", "train.py"], 0, "itself a launcher"),
        (["true", "-m", "torch.distributed.run"], 0, "itself a launcher"),
        (["--setup", "no-such-command", "true"], 125, "line 1: no-such-command"),
        (["help"], 0, "Usage: ddlaunch"),
    ],
)
def test_habits_from_other_tools_get_advice(tmp_path, command, status, advice):
    (tmp_path / "torchrun").symlink_to("/bin/true")
    result = run("ddlaunch", *command, cwd=tmp_path, status=status)
    assert advice in result.stdout + result.stderr
