"""Hangs, stragglers and sick GPUs, in real jobs. unit/test_watch.c has the finer judgements."""

import fcntl
import json
import os
import re
import signal
import socket
import textwrap

from harness import run, wait_until
from launching import stopped
from watch_kit import DDP, H100, PLAIN_PYTHON, Job, line_of, with_gpus

PLAIN = {"PYTHON_EXEC": PLAIN_PYTHON}
ANNOUNCE = 'echo "rank $RANK is process $$"'
IDLE = ["--no-python", "sh", "-c", f"{ANNOUNCE}; exec sleep 600"]


def script(folder, text, name="program.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return name


def test_each_fault_of_an_unmodified_script_is_named(tmp_path):
    (tmp_path / "fault").write_text("2 sleep")
    with Job(tmp_path, "--nproc-per-node", 3, "--hang-notice", 4, DDP) as job:
        asleep = rf"it is at \S+faulty_ddp.py:{line_of('# sleeps')} in misbehave"
        job.expect(rf"rank 2 on \S+ has not reached the rendezvous where 2 others .*{asleep}")

        job.tell("fault", "1 slow")
        slow = job.expect(r"warning: (.*) takes (\d+)% longer .* runs at (\d+)% of its speed")
        assert slow[1].startswith("rank 1 on ")
        assert 15 < int(slow[2]) < 50 and 65 < int(slow[3]) < 95

        job.tell("fault", "0 sleep")
        job.expect(rf"rank 0 on \S+ has not reached the collective where 2 others .*{asleep}")
        ranks = job.status()["ranks"]
        assert [rank["state"] for rank in ranks] == ["running", "waiting", "waiting"]
        assert [rank["warnings"] for rank in ranks] == [["hang"], ["straggler"], []]

        with (tmp_path / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            job.tell("fault", "2 hold")
            job.expect(rf"rank 2 on \S+ has not reached the c.*py:{line_of('waits with the GIL')} ")
        job.expect(r"(?s)rank 0 on \S+: going on again.*rank 2 on \S+: going on again")


def test_a_script_with_its_own_port_is_told_of_store_rank0(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
    program = script(
        tmp_path,
        f"""
        import os, torch.distributed as dist
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="{port}")
        dist.init_process_group("gloo")
        """,
    )
    with Job(tmp_path, program) as job:
        job.expect(f"waiting for a store at localhost:{port}, .* --store rank0")
    with Job(tmp_path, "--store", "rank0", program, name="cured") as job:
        assert job.wait() == 0


def test_localhost_on_a_second_node_is_named(cluster):
    # This stands in for the one function of PyTorch's that the test above has seen wrapped.
    package = cluster.workdir / "torch"
    (package / "distributed").mkdir(parents=True)
    waits = "import time\ndef _create_c10d_store(hostname, port, rank, world_size): time.sleep(600)"
    script(package / "distributed", waits, "rendezvous.py")
    program = script(
        cluster.workdir,
        """
        import os, torch.distributed.rendezvous as rendezvous
        rendezvous._create_c10d_store("localhost", os.environ["MASTER_PORT"], 0, 2)
        """,
    )
    flags = ["-w", "node[1-2]", "--env", f"PYTHON_EXEC={PLAIN_PYTHON}"]
    with Job(cluster.workdir, *flags, program, via=cluster.command()) as job:
        job.expect(r"ddlaunch: node2: .* at localhost:\d+, .* rank 0 is on another")


def test_ddtrain_names_a_rank_that_never_starts(tmp_path):
    late = '[ "$RANK" = 0 ] || sleep 600; exec ddtrain bench --layers 1 --seq-len 16'
    flags = ["--nproc-per-node", 2, "--hang-timeout", 3, "--no-python"]
    with Job(tmp_path, *flags, "sh", "-c", late) as job:
        assert job.wait() == 124
        assert re.search(
            r"first cause: rank 1 on \S+ has not reached the rendezvous", job.last_line
        )


def test_a_stopped_child_of_a_rank_is_named_across_hosts(cluster):
    wrapper = "sleep 600 & echo rank $RANK is process $!; wait"
    hosts = ["-w", "node[1-3]", "sh", "-c", wrapper]
    with Job(cluster.workdir, *hosts, via=cluster.command()) as job:
        job.stop_rank(2)
        job.expect(rf"warning: rank 2 on node3 is stopped.*process {job.pid(2)} \(")
        assert [rank["state"] for rank in job.status()["ranks"]][2] == "stopped"
        os.kill(job.pid(2), signal.SIGCONT)
        job.expect("rank 2 on node3: going on again")
        assert len(job.warnings()) == 1


def test_a_rank_in_the_kernel_is_named(tmp_path):
    # Until its child has executed, the caller of posix_spawn sleeps as it would on a dead disk.
    program = script(
        tmp_path,
        """
        import os, time
        if os.environ["RANK"] == "1":
            os.mkfifo("never")
            blocks = [(os.POSIX_SPAWN_OPEN, 0, "never", os.O_RDONLY, 0)]
            os.posix_spawn("/bin/true", ["true"], {}, file_actions=blocks)
        time.sleep(600)
        """,
    )
    with Job(tmp_path, "--nproc-per-node", 2, program, env=PLAIN) as job:
        job.expect(r"warning: rank 1 on \S+ is stuck in the kernel")


def test_hang_timeout_blames_the_rank_that_is_behind_and_restarts(tmp_path):
    beats = """
        echo step=1 > "$DDLAUNCH_HEARTBEAT"
        [ "$TORCHELASTIC_RESTART_COUNT" = 1 ] && exit
        [ "$RANK" = 1 ] || echo step=2 > "$DDLAUNCH_HEARTBEAT"
        exec sleep 600"""
    flags = ["--nproc-per-node", 3, "--hang-timeout", 3, "--max-restarts", 1, "--no-python"]
    with Job(tmp_path, *flags, "sh", "-c", beats) as job:
        assert job.wait() == 0
    cause = r"rank 1 on \S+ has not reached the step where 2 others have waited .*--hang-timeout"
    job.expect(f"first cause: {cause}")
    job.expect(rf"finished after 2 attempts .* restarts took .*\n.*attempt 1: {cause}")
    status = job.status()
    assert re.match(cause, status["failures"][0]["cause"])
    assert status["lost_seconds"] >= 3 and not status["warnings"][0]["active"]
    (record,) = tmp_path.glob("ddlaunch/jobs/*/events.jsonl")
    events = [json.loads(line)["event"] for line in record.read_text().splitlines()]
    assert [event for event in events if event not in ("notice", "agent")] == [
        *("start", "ranks", "warning", "failure", "ranks", "summary", "end")
    ]


def test_a_hang_is_ended_while_the_workstation_sleeps(cluster):
    ranks = f'[ "$TORCHELASTIC_RESTART_COUNT" = 1 ] && exec touch again; {ANNOUNCE}; exec sleep 600'
    flags = ["-w", "node[1-2]", "--hang-timeout", 3, "--max-restarts", 1]
    with Job(cluster.workdir, *flags, "sh", "-c", ranks, via=cluster.command()) as job:
        job.pid(1)
        with stopped(job.keeper):
            job.stop_rank(1)
            wait_until((cluster.workdir / "again").exists, "the second attempt")
        assert job.wait() == 0
        job.expect(r"first cause: rank 1 on node2 is stopped.*--hang-timeout")


def test_without_a_secret_a_place_is_told_only_on_its_own_node(cluster):
    program = script(
        cluster.workdir,
        """
        import os, time
        if os.environ["RANK"] == "0":
            os.system('echo waiting=1 > "$DDLAUNCH_HEARTBEAT"')
        time.sleep(600)
        """,
    )

    def on(node):
        via = [cluster.script, "on", cluster.dir, f"node{node + 1}", "env", "-C", cluster.workdir]
        via += [f"PATH={os.environ['PATH']}", f"PYTHON_EXEC={PLAIN_PYTHON}", "TMPDIR=/tmp"]
        flags = ["--nnodes", 2, "--node-rank", node, "--master-addr", "10.71.1.1"]
        flags += ["--master-port", 29417, "--hang-timeout", 3]
        return Job(cluster.workdir, *flags, program, via=via, name=f"node{node}")

    with on(0) as first, on(1) as second:
        assert first.wait() == second.wait() == 124, first.said()
    first.expect(r"first cause: rank 1 on \S+ has not reached the rendezvous")
    second.expect(r"rank 1 is at \S+program.py:5 in <module>")
    assert "program.py" not in first.said()


def test_the_hook_keeps_the_users_sitecustomize_and_has_an_off_switch(tmp_path):
    (tmp_path / "own").mkdir()
    script(tmp_path / "own", "MINE = True", "sitecustomize.py")
    program = script(
        tmp_path,
        """
        import os, sys, threading, sitecustomize
        open("pipe", "w").write(os.environ["DDLAUNCH_HEARTBEAT"])
        print(sitecustomize.MINE, "ddlaunch_hook" in sys.modules, threading.active_count())
        print([path for path in sys.path if "ddwatch" in path])
        """,
    )
    env = {**os.environ, **PLAIN, "PYTHONPATH": "own"}
    env["XDG_STATE_HOME"] = str(tmp_path)
    for flags, is_hooked in ([], True), (["--no-hook"], False):
        result = run("ddlaunch", *flags, program, cwd=tmp_path, env=env)
        assert (result.stdout, result.stderr) == (f"True {is_hooked} 1\n[]\n", "")
        assert not os.path.exists(os.path.dirname((tmp_path / "pipe").read_text()))


def stand_in_torch(folder, native):
    """What the hook looks at, in a release with a process group and these native functions."""
    package = folder / "torch" / "distributed"
    package.mkdir(parents=True)
    script(package, "def _create_c10d_store(address): pass", "rendezvous.py")
    script(package, "class _world: default_pg = 1", "distributed_c10d.py")
    script(package.parent, textwrap.dedent(native) + "_distributed_c10d = Native()", "_C.py")
    return "import json, os, time, torch._C, torch.distributed.distributed_c10d\n"


def test_the_hook_leaves_a_pytorch_alone_whose_insides_have_changed(tmp_path):
    imports = stand_in_torch(tmp_path, "class Native: _dump_fr_trace_json = 1\n")
    body = """
        import torch.distributed.rendezvous as rendezvous
        while len(os.listdir("/proc/self/task")) > 1:
            time.sleep(0.01)
        print(rendezvous._create_c10d_store.__name__)
        """
    with Job(tmp_path, script(tmp_path, imports + textwrap.dedent(body)), env=PLAIN) as job:
        assert job.wait() == 0
    assert job.said() == "_create_c10d_store\n"


def test_the_hook_reads_the_recorder_that_newer_releases_keep_for_nccl(tmp_path):
    native = """
        import json, os
        class Native:
            def _dump_fr_trace_json(self, with_entries, only_active, backend="gloo"):
                "backend: whose recorder"
                counts = {"last_enqueued_collective": 6 + int(os.environ["RANK"]),
                          "last_completed_collective": 6}
                return json.dumps({"pg_status": {"0": counts} if backend == "nccl2" else {}})
        """
    spins = 'while os.environ["RANK"] == "0": pass\ntime.sleep(600)'
    program = script(tmp_path, stand_in_torch(tmp_path, native) + spins)
    with Job(tmp_path, "--nproc-per-node", 2, "--hang-notice", 3, program, env=PLAIN) as job:
        job.expect(r"rank 0 on \S+ has not reached the collective where 1 other.*program.py:2 ")


def test_a_program_on_nccl_alone_is_judged_from_ras(tmp_path):
    program = script(
        tmp_path,
        """
        import json, os, pathlib, socket, time
        pathlib.Path("new" + os.environ["RANK"]).write_text(str(os.getpid()))
        os.rename("new" + os.environ["RANK"], "pid" + os.environ["RANK"])
        if os.environ["RANK"] != "0":
            time.sleep(600)
        host, port = os.environ["NCCL_RAS_ADDR"].split(":")
        server = socket.create_server((host, int(port)))
        while True:
            with server.accept()[0] as client, client.makefile("rw", 1) as talk:
                assert talk.readline() == "SET FORMAT json\\n"
                print("OK", file=talk, flush=True)
                assert talk.readline() == "STATUS\\n"
                ranks = [
                    {"host": host, "pid": int(path.read_text()),
                     "collective_counts": {"AllReduce": 6 if path.name == "pid2" else 7}}
                    for path in pathlib.Path().glob("pid*")
                ]
                json.dump({"communicators": [{"ranks": ranks, "missing_ranks": []}]}, talk)
        """,
    )
    env = {**PLAIN, **with_gpus(tmp_path, f"3 {H100}")}
    with Job(tmp_path, "--nproc-per-node", 3, "--hang-notice", 3, program, env=env) as job:
        job.expect(r"rank 2 on \S+ \(GPU 2\) has not reached the collective where 2 others")


def test_the_hot_gpu_is_named_with_a_flag_that_leaves_it_out(cluster):
    cool = f"{H100}, temperature.gpu=40"
    hot = f"5 {cool}; 1 {H100}, temperature.gpu=86, utilization.gpu=99; 2 {cool}"
    path = with_gpus(cluster.workdir, "")["PATH"]
    (cluster.workdir / "hosts").write_text(f'node1 FAKE_GPUS="2 {cool}"\nnode2 FAKE_GPUS="{hot}"')
    flags = ["-H", "hosts", "--env", f"PATH={path}"]
    with Job(cluster.workdir, *flags, *IDLE, via=cluster.command()) as job:
        advice = job.expect(r"GPU 5 on node2 \(NVIDIA H100.* 86 C .* 40 C; (.*) leaves it out")[1]
        wait_until(lambda: re.search(r"\n! +7 node2 +5 running .* 86C", job.ask("status", "job")))
        assert len(job.warnings()) == 1
    show = 'echo "$DDLAUNCH_HOST $LOCAL_WORLD_SIZE $CUDA_VISIBLE_DEVICES"'
    result = cluster.run("ddlaunch", *flags, *advice.split(), "sh", "-c", show)
    assert "node2 7 0,1,2,3,4,6,7\n" in result.stdout


def test_lost_gpus_ecc_errors_and_stray_contexts_are_named(tmp_path):
    with Job(tmp_path, "--nproc-per-node", 6, *IDLE, env=with_gpus(tmp_path, f"6 {H100}")) as job:
        errors = "ecc.errors.uncorrected.volatile.total=2"
        job.tell(
            ".fake-gpus",
            f"2 {H100}; 1 {H100}, lost=1; 1 {H100}, {errors};"
            f"1 {H100}, lost=quietly; 1 {H100}, temperature.gpu=[GPU requires reset];"
            f"app 0 {job.pid(0)} 9000; app 1 {job.pid(1)} 9000; app 0 {job.pid(1)} 520; app 1 1 99",
        )
        job.expect(
            r"GPU 2 on .* has fallen off the bus; --env CUDA_VISIBLE_DEVICES=0,1,3,4,5 leaves"
        )
        job.expect(r"GPU 3 on .* has uncorrected ECC errors \(2\)")
        job.expect(r"rank 1 on \S+ \(GPU 1\) also holds a context .*\(520 MiB on GPU 0 ")
        job.expect(r"GPU 4 on .* has fallen off the bus")
        job.expect(r"GPU 5 on .* needs a reset")
        assert len(job.warnings()) == 5


def test_a_hung_nvidia_smi_harms_nothing(tmp_path):
    hangs = f"echo hang > .fake-gpus; {ANNOUNCE}; while [ ! -e done ]; do sleep 0.1; done"
    with Job(
        tmp_path, "--no-python", "sh", "-c", hangs, env=with_gpus(tmp_path, f"1 {H100}")
    ) as job:
        job.pid(0)
        rank = wait_until(
            lambda: [r for r in job.status()["ranks"] if r.get("quiet_seconds", 0) > 1]
        )
        assert rank[0]["gpu"]["model"] == H100 and rank[0]["gpu"]["celsius"] is None
        job.tell("done", "")
        assert job.wait() == 0 and not job.warnings()


def test_the_c_heartbeat_needs_only_its_header(tmp_path):
    source = "#include <ddheartbeat.h>\nint main(void) { ddheartbeat(41, 0.5, 7); return pause(); }"
    include = f"-I{os.environ['DD_PREFIX']}/include"
    run(
        "cc", "-std=c99", "-Wall", "-Werror", include, script(tmp_path, source, "a.c"), cwd=tmp_path
    )
    with Job(tmp_path, "./a.out") as job:
        wait_until(lambda: '"step": 41' in job.ask("status", "--json", "job", status=None))
