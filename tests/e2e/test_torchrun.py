"""ddlaunch in torchrun's place on one machine. Where both can run a case, both do."""

import json
import os
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import TESTS, run, wait_until
from launching import ANNOUNCE
from ssh_lab import Terminal, environment

# No import of torch, which would cost each rank seconds.
REPORT = """
import json, os, sys
facts = {"env": dict(os.environ), "argv": sys.orig_argv[1:], "cwd": os.getcwd()}
open(f"{os.environ['OUT']}/{os.environ['RANK']}.json", "w").write(json.dumps(facts))
"""
CHATTER = 'for s in 1 2; do echo "loss $RANK" >&$s; echo "a,b $RANK" >&$s; echo other >&$s; done'
OUR_OWN = r"DDLAUNCH_\w+|(NCCL|GLOO)_SOCKET_IFNAME|NCCL_RAS_ADDR|PWD|PYTHONPATH"
# Each launcher chooses these, and torchrun's own imports leak some.
CHOSEN = ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "OUT"]
LEAKED = r"KMP_\w+|TORCHINDUCTOR_\w+|CUDA_MODULE_LOADING"


def run_both(cluster, *arguments, status=0, **variables):
    """Yields each launcher's result and its folder for results, ddlaunch's first.

    They run on the test workstation, where torchrun's name look-ups go nowhere."""
    for launcher in ("ddlaunch", "torchrun"):
        out = cluster.workdir / launcher
        out.mkdir()
        words = [str(word).replace("@OUT", str(out)) for word in arguments]
        env = {name: value.replace("@OUT", str(out)) for name, value in variables.items()}
        yield (
            cluster.run(launcher, *words, env=environment(OUT=str(out), **env), status=status),
            out,
        )


def reports(out):
    found = [json.loads(path.read_text()) for path in sorted(out.glob("*.json"))]
    for facts in found:
        for name in CHOSEN:
            facts["env"][name] = bool(facts["env"][name])
        facts["env"] = {
            name: value
            for name, value in facts["env"].items()
            if not re.fullmatch(f"{OUR_OWN}|{LEAKED}", name)
        }
    return found


@pytest.mark.parametrize(
    ("arguments", "variables", "ranks"),
    [
        (
            "--nproc_per=2 --max_rest 3 --rol trainer --rdzv-backend c10d "
            "--rdzv_endpoint localhost:0 --rdzv-id job7 --signals-to-handle SIGTERM,SIGUSR1 "
            "report.py --nnodes 9 -m ${local_rank} x$local_rank/ $local_ranks ${rank}",
            {"PET_MAX_RESTARTS": "5"},
            2,
        ),
        (
            "-- report a",
            {
                "PET_NPROC_PER_NODE": "2",
                "PET_MODULE": "1",
                "PET_NO_PYTHON": "0",
                "PET_VIRTUAL_LOCAL_RANK": "1",
                "PET_RDZV_BACKEND": "c10d",
                "PET_RDZV_ENDPOINT": "localhost:0",
                "PET_RDZV_ID": "pet",
                "PET_RDZV_CONF": "join_timeout = 60, is_host=true",
                "PET_LOG_DIR": "/dev/null",
                "CUDA_VISIBLE_DEVICES": "5,3",
                "OMP_NUM_THREADS": "3",
                "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
                "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            },
            2,
        ),
    ],
    ids=["flags", "variables"],
)
def test_ranks_get_torchruns_command_and_environment(cluster, arguments, variables, ranks):
    (cluster.workdir / "report.py").write_text(REPORT)
    ours, theirs = (reports(out) for _, out in run_both(cluster, *arguments.split(), **variables))
    assert len(ours) == ranks and ours == theirs


def test_a_command_on_each_node_gives_torchruns_ranks(own_cluster):
    cluster, seen = own_cluster, []
    (cluster.workdir / "report.py").write_text(REPORT)
    for launcher in ("ddlaunch", "torchrun"):
        out = cluster.workdir / launcher
        out.mkdir()

        def on_node(k, launcher=launcher, out=out):
            flags = f"--nnodes 2 --node-rank {k} --nproc-per-node {k + 1} --master-addr 10.71.1.1"
            settings = ["-C", cluster.workdir, f"OUT={out}", "TMPDIR=/tmp"]
            cluster.on(f"node{k + 1}", "env", *settings, launcher, *flags.split(), "report.py")

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(on_node, (0, 1)))
        seen.append(reports(out))
    assert len(seen[0]) == 3 and seen[0] == seen[1]


def test_the_defaults_are_one_rank_under_python_with_bare_output(cluster):
    (cluster.workdir / "train").write_text(REPORT + "print('plain')")
    (cluster.workdir / "python").write_text(f'#!/bin/sh\nWRAPPED=1 exec {sys.executable} "$@"\n')
    (cluster.workdir / "python").chmod(0o755)
    seen = []
    for result, out in run_both(cluster, "train", PYTHON_EXEC=str(cluster.workdir / "python")):
        (facts,) = reports(out)
        assert facts["env"].pop("TORCHELASTIC_RUN_ID") and facts["env"]["WRAPPED"]
        seen.append((result.stdout, facts))
    assert seen[0] == seen[1] and seen[0][0] == "plain\n"


@pytest.mark.parametrize(
    ("flags", "template"),
    [
        ("-t 0:3,1:1,2:3 -r 1:2,3:1 --local-ranks-filter 0,1,3", ""),
        ("--tee=3 --role w", "<$role_name ${rank}/$local_rank $other>"),
    ],
)
def test_logs_tee_and_filters_are_torchruns(cluster, flags, template):
    arguments = [
        "--standalone",
        "--nproc-per-node",
        "4",
        "--log_dir",
        "@OUT/new/logs",
        *flags.split(),
    ]
    arguments += ["--duplicate-stdout-filters", "loss,a,,b", "--duplicate_stderr_filters", "loss"]
    arguments += ["--no-python", "sh", "-c", CHATTER]
    seen = []
    for result, out in run_both(
        cluster, *arguments, TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE=template
    ):
        (root,) = (out / "new" / "logs").iterdir()
        files = {
            str(p.relative_to(root)): sorted(p.read_text().splitlines())
            for p in root.rglob("*.log")
        }
        unlabelled = re.sub(r"(?m)^\[\S+:\d\] ", "", result.stderr)
        errors = re.findall(r"(?m)^.*(?:loss \d|a,b \d|other)$", unlabelled)
        seen.append((files, sorted(result.stdout.splitlines()), sorted(errors)))
    (our_files, *our_console), (their_files, *their_console) = seen
    assert our_console == their_console and all(our_console)
    assert their_files["attempt_0/filtered_stdout.log"]
    assert {name: our_files[name] for name in their_files} == their_files


def test_a_recorded_error_is_kept_reported_and_passed_on(cluster):
    (cluster.workdir / "fail.py").write_text(
        "from torch.distributed.elastic.multiprocessing.errors import record\n"
        "@record\ndef main():\n    raise ValueError('bad shard')\nmain()\n"
    )
    arguments = ["--log-dir", "@OUT", "-r", "3", "fail.py"]
    for result, out in run_both(cluster, *arguments, status=1, TORCHELASTIC_ERROR_FILE="@OUT/top"):
        (recorded,) = out.glob("*/attempt_0/0/error.json")
        for path in (recorded, out / "top"):
            assert json.loads(path.read_text())["message"]["message"] == "ValueError: bad shard"
        assert "ValueError: bad shard" in result.stderr


def test_every_flag_of_torchrun_is_known_in_each_spelling_and_abbreviation():
    from torch.distributed.run import get_args_parser

    options = {
        name: action for action in get_args_parser()._actions for name in action.option_strings
    }
    assert len(options) > 45
    options = {name: action for name, action in options.items() if "completion" not in name}

    def resolve(word, action):
        """The flag that ddlaunch names, when its value is missing or one too many."""
        error = run("ddlaunch", f"{word}=x" if action.nargs == 0 else word, status=2).stderr
        return re.sub(r"(?s)ddlaunch: (\S+) (needs a|takes no) value.*", r"\1", error)

    for name, action in options.items():
        canonical = next(each for each in action.option_strings if each.startswith("--"))
        starts = [name[:k] for k in range(3, len(name))]
        unique = [
            s for s in starts if {a for n, a in options.items() if n.startswith(s)} == {action}
        ]
        for word in [name, *unique[:1]]:
            assert resolve(word, action) == canonical, word


@pytest.mark.parametrize(
    "arguments",
    [
        "--rdzv-backend etcd",
        "--rdzv-conf protocol=https",
        "--rdzv-conf store_type=file",
        "--rdzv-conf is_host=perhaps",
        "--rdzv-conf join_timeout",
        "--logs-specs mine",
        "--event-log-handler console",
        "--nproc-per-node xpu",
        "--signals-to-handle SIGTERM,SIGXCPU",
        "--numa-binding best",
        "--redirects 4",
        "--local-ranks-filter first",
        "--module --no-python",
        "--nnodes 1:2",
        "--node-rank 2 --nnodes 2",
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(arguments):
    assert arguments.split()[0] in run("ddlaunch", *arguments.split(), "true", status=2).stderr


def test_the_flags_of_later_releases_are_known_and_take_no_abbreviation(tmp_path):
    flags = ["--log-line-prefix-template", "${hostname}:${rank}: ", "--exit_barrier_timeout", "1.5"]
    result = run("ddlaunch", *flags, "--log-", tmp_path, "--tee", "3", "--no-python", "echo", "x")
    assert result.stdout == f"{os.uname().nodename}:0: x\n" and list(tmp_path.iterdir())


def test_a_key_for_the_store_travels_masked_and_leaves_the_store_to_pytorch(cluster):
    env = {**os.environ, "TORCH_TCPSTORE_TLS_PSK": "0123456789" * 4}
    show = ["sh", "-c", "echo $TORCHELASTIC_USE_AGENT_STORE ${#TORCH_TCPSTORE_TLS_PSK}"]
    assert cluster.run("ddlaunch", "-w", "node1", *show, env=env).stdout == "[node1:0] False 40\n"
    plan = cluster.run("ddlaunch", "-w", "node1", "--dry-run", "true", env=env).stdout
    assert "TORCH_TCPSTORE_TLS_PSK=***" in plan


def test_the_file_timer_is_refused_and_too_few_gpus_are_named():
    env = environment(TORCHELASTIC_ENABLE_FILE_TIMER="1")
    assert "FILE_TIMER" in run("ddlaunch", "true", env=env, status=2).stderr
    env = environment(CUDA_VISIBLE_DEVICES="0")
    result = run(
        "ddlaunch", "--virtual-local-rank", "--nproc-per-node=2", "true", env=env, status=125
    )
    assert "needs a GPU for each of 2 ranks" in result.stderr


def test_cpu_and_auto_count_the_allowed_cores():
    for rule in ("cpu", "auto"):
        result = run("ddlaunch", "--nproc-per-node", rule, "printenv", "RANK")
        assert len(result.stdout.split()) == len(os.sched_getaffinity(0))


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT"])
def test_ranks_get_the_signal_that_stops_the_job(launch, name):
    job = launch(sys.executable, "-c", SIGNAL_PRINTER, before=["env", "--default-signal"])
    job.wait_for("ready")
    job.signal(getattr(signal, f"SIG{name}"))
    assert job.wait() == 128 + getattr(signal, f"SIG{name}")
    wait_until(lambda: list(job.out_path.parent.parent.glob(f"got-SIG{name}")))


SIGNAL_PRINTER = """
import signal, sys
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
open(f"got-{signal.sigwait(wanted).name}", "w")
"""


@pytest.mark.parametrize("hosts", [[], ["-w", "node[1-2]"]], ids=["here", "over ssh"])
def test_usr_signals_are_passed_on_and_nohup_is_respected(request, launch, hosts):
    on = request.getfixturevalue("cluster") if hosts else None
    script = f"""for s in USR1 USR2 HUP; do trap "echo got $s" $s; done; {ANNOUNCE}
                 while :; do sleep 0.05; done"""
    job = launch(*(hosts or ["--nproc-per-node", 2]), "sh", "-c", script, on=on, before=["nohup"])
    job.ranks(2)
    job.signal(signal.SIGHUP)
    for count, number in enumerate([signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR1], 1):
        job.signal(number)
        job.wait_for("got USR", 2 * count)
    job.signal(signal.SIGTERM)
    assert job.wait() == 128 + signal.SIGTERM
    assert re.findall(r"got (\w+)", job.out) == 2 * ["USR1"] + 2 * ["USR2"] + 2 * ["USR1"]


@pytest.mark.parametrize("hosts", [[], ["-w", "node[1-2]"]], ids=["here", "over ssh"])
def test_input_reaches_rank_0_alone(request, hosts):
    start = request.getfixturevalue("cluster").run if hosts else run
    result = start(
        "ddlaunch",
        *(hosts or ["--nproc-per-node=2"]),
        "sh",
        "-c",
        "echo $RANK $(wc -c)",
        input="x" * 3_000_000,
    )
    assert sorted(re.findall(r"(?m)\d+ \d+$", result.stdout)) == ["0 3000000", "1 0"]


@pytest.mark.parametrize(
    "flags", [[], ["--nproc-per-node=2"], ["-w", "node[1-2]"]], ids=["alone", "two", "over ssh"]
)
def test_breakpoint_works_in_rank_0(request, tmp_path, flags):
    cluster = request.getfixturevalue("cluster") if "-w" in flags else None
    folder = cluster.workdir if cluster else tmp_path
    (folder / "debug.py").write_text(
        "import os\nloss = 1234\nif os.environ['RANK'] == '0':\n"
        "    breakpoint()\n    print('now', loss)\n"
    )
    command = ["ddlaunch", *flags, "debug.py"]
    terminal = Terminal(cluster.command(*command) if cluster else command, cwd=folder)
    request.addfinalizer(terminal.close)
    terminal.expect("(Pdb) ")
    terminal.type("p loss * 2\n")
    terminal.expect("2468")
    wait_until(lambda: "(Pdb) " in terminal.screen().partition("2468")[2], "the next prompt")
    terminal.type("loss = 7\nc\n")
    assert terminal.finish() == 0
    assert "now 7" in terminal.seen


def test_a_dry_run_shows_each_node_masks_secrets_and_starts_nothing(cluster):
    (cluster.workdir / "hosts").write_text(
        "node1 slots=2\nnode2 NCCL_DEBUG=INFO WANDB_API_KEY=hunter2\n"
    )
    words = ["--env", "HF_TOKEN", "touch", "ran", "--api-key", "hunter3", "--hub_token=hunter4"]
    result = cluster.run(
        "ddlaunch", "-H", "hosts", "--dry-run", *words, env=environment(HF_TOKEN="hunter1")
    )
    first, second = result.stdout.split("node2: ")
    assert first.startswith("node1: ranks 0-1 of 3\n  interface: eth0\n")
    assert second.startswith("rank 2 of 3\n  interface: enp1s0\n")
    assert "NCCL_DEBUG=INFO" in second and "NCCL_DEBUG" not in first
    assert "HF_TOKEN=****" in first and "command: touch ran --api-key ****" in first
    assert "hunter" not in result.stdout + result.stderr
    assert not (cluster.workdir / "ran").exists()


def test_a_script_that_differs_is_reported_once_with_the_hosts_folded(lab):
    for node in lab.cluster.nodes:
        (lab.cluster.home(node) / "train.py").write_text(f"print({node == 'node3'})")
    result = lab.run("ddlaunch", "-w", "node[1-3]", "--workdir", "~", "train.py", status=125)
    assert result.stdout == "" and len(result.stderr.splitlines()) == 1
    assert "one version is on node[1-2], another on node3" in result.stderr


def test_deepspeeds_filters_and_environment_file_apply(lab):
    (lab.dir / "hostfile").write_text("".join(f"node{k} slots=4\n" for k in (1, 2, 3)))
    (lab.cluster.home("ws") / ".deepspeed_env").write_text("A=home\nB=home\n")
    (lab.dir / ".deepspeed_env").write_text("B=$HOME/b\n\n")
    for node in lab.cluster.nodes:
        (lab.cluster.home(node) / ".fake-gpus").write_text("4 NVIDIA L40S")
    shutil.copy(TESTS / "testbed" / "nvidia-smi", lab.dir)
    env = environment(PATH=f"{lab.dir}:{os.environ['PATH']}")

    def ranks(*flags):
        show = "echo $CUDA_VISIBLE_DEVICES $A $B"
        return sorted(
            lab.run(
                "ddlaunch", "-H", "hostfile", *flags, "sh", "-c", show, env=env
            ).stdout.splitlines()
        )

    values = f"home {Path('~root').expanduser()}/b"
    expected = [f"[node1:0] 2 {values}", f"[node3:1] 0,1 {values}", f"[node3:2] 0,1 {values}"]
    assert ranks("--include", "node3:0,1@node1:2") == expected
    assert ranks("--exclude", "node1:0,1,3@node2@node3:2,3") == expected
