"""ddlaunch in a real Slurm: allocations, srun, preemption, the time limit and scancel."""

import functools
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

from harness import is_running, run, wait_until
from launching import parent_of, stopped
from numerics.kit import command, write_model, write_samples
from odd_text import check_a_launch
from slurm_lab import Slurm

SHOW = (
    'echo "$RANK/$WORLD_SIZE $SLURMD_NODENAME gpus=$CUDA_VISIBLE_DEVICES'
    ' $SLURM_PROCID$SLURM_NTASKS$SLURM_LOCALID$SLURM_NPROCS$SLURM_NTASKS_PER_NODE."'
)
# Counts its signals, takes argv[1] seconds to save, and finishes in its second run.
SAVER = """
import os, signal, sys, time
got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(1))
if os.environ.get("SLURM_RESTART_COUNT"):
    sys.exit(print("resumed"))
print("pid", os.getpid())
while not got:
    time.sleep(0.1)
    if "talk" in sys.argv:
        print("step")
print("saving")
time.sleep(float(sys.argv[1]))
print("saved after", len(got), "signal")
"""
TORCH_JOB = """
import os, signal, time, torch, torch.distributed as dist
stop = torch.zeros(1)
signal.signal(signal.SIGTERM, lambda *_: stop.fill_(1))
dist.init_process_group("gloo")
resumed = os.path.exists("state.pt")
step, total = torch.load("state.pt") if resumed else (0, 0)
last = step + 3 if resumed else None
print("from step", step)
while step != last:
    both = torch.cat([torch.tensor([dist.get_rank() + 1.0]), stop])
    dist.all_reduce(both)
    step, total = step + 1, total + int(both[0])
    if both[1]:
        if dist.get_rank() == 0:
            torch.save((step, total), "state.pt")
        print("saved step", step)
        break
    time.sleep(0.05)
else:
    print("finished with", total / step, "a step")
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def shared_slurm():
    with Slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(shared_slurm):
    shared_slurm.new_workdir()
    (shared_slurm.workdir / "saver.py").write_text(SAVER)
    yield shared_slurm
    print(shared_slurm.log())
    shared_slurm.clear()


def salloc(slurm, request, *words, **options):
    return slurm.run("salloc", "-Q", *request.split(), *words, **options)


def ranks(output):
    """What SHOW printed, in rank order."""
    found = re.findall(r"(\d+)/(\d+) (n\d) gpus=(\S*) \.$", output, re.M)
    assert sorted(int(rank) for rank, *_ in found) == list(range(int(found[0][1]))), output
    return [f"{node}:{gpus}" for _, _, node, gpus in sorted(found, key=lambda row: int(row[0]))]


TWO_BY_TWO = ["n1:0,1"] * 2 + ["n2:0,1"] * 2


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ("--gres=gpu:2", TWO_BY_TWO),
        ("--gpus-per-node=2 --cpus-per-gpu=1", TWO_BY_TWO),
        ("--ntasks-per-node=2 --gpus-per-task=1", TWO_BY_TWO),
        ("--gpus=7 --mem-per-cpu=100", ["n1:0,1,2,3"] * 4 + ["n2:0,1,2"] * 3),
        ("--exclusive", ["n1:0,1,2,3"] * 4 + ["n2:0,1,2,3"] * 4),
        ("-n3", ["n1:", "n2:"]),
    ],
)
def test_there_is_a_rank_for_each_allocated_gpu(slurm, request_, expected):
    result = salloc(slurm, f"-N2 -w n[1-2] {request_}", "ddlaunch", "sh", "-c", SHOW)
    assert ranks(result.stdout) == expected
    assert result.stderr == ""


def test_a_batch_job_keeps_to_its_own_gpus_and_cpus(slurm):
    holder = slurm.submit("-w n2 --gres=gpu:3 -o /dev/null", "sleep 600")
    wait_until(lambda: slurm.show(holder, "JobState") == "RUNNING")
    line = f"ddlaunch sh -c '{SHOW}; echo cpus $SLURMD_NODENAME $SLURM_CPUS_PER_TASK $(nproc)'"
    slurm.submit("-N2 -w n[1-2] --gres=gpu:1 -c1", line)
    slurm.wait_for_log("cpus", 2)
    assert ranks(slurm.log()) == ["n1:0", "n2:3"]
    assert "cpus n1 1 1" in slurm.log() and "cpus n2 1 1" in slurm.log()


def test_the_agent_gets_all_the_cpus_of_its_node(slurm):
    result = salloc(slurm, "-N1 -c2", "ddlaunch", "nproc", env={"SRUN_CPUS_PER_TASK": "1"})
    assert result.stdout.split()[-1] == "2"


def test_w_and_x_narrow_the_allocation(slurm):
    def launch(*flags, **options):
        return salloc(slurm, "-N3 --gres=gpu:1", "ddlaunch", *flags, "sh", "-c", SHOW, **options)

    assert ranks(launch("-x", "n1").stdout) == ["n2:0", "n3:0"]
    assert ranks(launch("-w", "n3").stdout) == ["n3:0"]
    assert "n9" in launch("-w", "n9", status=2).stderr


def test_the_advice_to_leave_out_a_sick_gpu_can_be_followed(slurm):
    launch = ["ddlaunch", "--exclude=n2:1", "sh", "-c", SHOW]
    result = salloc(slurm, "-N2 -w n[1-2] --gres=gpu:3", *launch)
    assert ranks(result.stdout) == ["n1:0,1,2"] * 3 + ["n2:0,2"] * 2
    assert result.stderr == ""


def test_a_heterogeneous_job_uses_all_of_its_components(slurm):
    request = "-wn1 --gres=gpu:1 : -wn2 --gpus=2 : -wn3"
    result = salloc(slurm, request, "ddlaunch", "sh", "-c", SHOW)
    assert ranks(result.stdout) == ["n1:0", "n2:0,1", "n2:0,1", "n3:"]
    assert result.stderr == ""


def test_a_detached_job_is_said_to_die_with_its_allocation(slurm):
    script = "ddlaunch --detach --name brief true && ddlaunch attach brief"
    assert "it dies with Slurm job" in salloc(slurm, "-N1", "sh", "-c", script).stderr


def test_others_gpus_stay_hidden_whatever_sinfo_is_set_to_show(slurm):
    env = {"SINFO_PARTITION": "none", "CUDA_VISIBLE_DEVICES": "0,1"}
    result = salloc(slurm, "-w n1", "ddlaunch", "sh", "-c", SHOW, env=env)
    assert ranks(result.stdout) == ["n1:"]


def test_missing_gpus_are_reported(slurm):
    launch = ["ddlaunch", "sh", "-c", SHOW]
    result = salloc(slurm, "-N2 --gres=gpu:3", *launch, env={"FAKE_GPUS": "2 NVIDIA L40S"})
    assert "Slurm allocated 3 GPUs here, but 2 can be seen" in result.stderr
    assert len(ranks(result.stdout)) == 4


def test_a_job_that_is_over_is_refused(slurm):
    result = slurm.run("ddlaunch", "true", env={"SLURM_JOB_ID": "99999"}, status=2)
    assert "unset SLURM_JOB_ID" in result.stderr


@pytest.mark.parametrize("start", ["salloc -Q", "srun"])
def test_text_stays_text(slurm, start):
    for seed in range(3):
        launch = functools.partial(slurm.run, *start.split(), "ddlaunch", "--no-python")
        check_a_launch(f"{start}{seed}", slurm.workdir, launch)


def test_output_and_input_pass_through_srun_whole(slurm):
    text = "".join(f"{n} {'é' * (n % 3000)}\n" for n in range(0, 30000, 37))
    result = salloc(slurm, "-N1", "ddlaunch", "cat", input=text)
    assert [line[line.index("] ") + 2 :] for line in result.stdout.splitlines()] == text.split(
        "\n"
    )[:-1]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gres=gpu:2", TWO_BY_TWO),
        ("--gres=gpu:2 --ntasks-per-node=2 -K1", TWO_BY_TWO),
        ("--ntasks-per-node=2 --gpus-per-task=1", ["n1:0", "n1:1", "n2:0", "n2:1"]),
    ],
)
def test_srun_ddlaunch_makes_one_job(slurm, flags, expected):
    result = slurm.run("srun", "-N2", "-wn[1-2]", *flags.split(), "ddlaunch", "sh", "-c", SHOW)
    assert ranks(result.stdout) == expected
    assert result.stderr == ""


def test_tasks_that_are_not_bound_to_their_gpus_do_not_all_take_the_first(slurm):
    launch = ["srun", "--gpu-bind=none", "ddlaunch", "sh", "-c", "echo place $LOCAL_RANK"]
    result = salloc(slurm, "-N1 --ntasks-per-node=2 --gpus-per-task=1", *launch)
    assert sorted(re.findall(r"place (\d)", result.stdout)) == ["0", "1"]


def test_spare_tasks_lend_their_cpus_and_outlast_srun_wait(slurm):
    srun = ["srun", "-N1", "-n2", "--cpu-bind=threads", "--wait=1"]
    assert slurm.run(*srun, "ddlaunch", "sh", "-c", "sleep 2; nproc").stdout.split()[-1] == "2"


def test_a_crash_is_blamed_restarted_and_not_requeued(slurm):
    job = slurm.submit(
        "-N2", "ddlaunch --max-restarts 1 sh -c '[ $RANK = 1 ] && exit 7; sleep 600'"
    )
    slurm.wait_for_log("2 times in a row")
    assert slurm.wait_for_rest(job) == "FAILED" and slurm.show(job, "ExitCode") == "7:0"
    assert re.search(r"first cause: rank 1 on n\d exited with code 7", slurm.log())
    assert not list(slurm.workdir.glob(".log*"))


def test_a_lost_agent_is_started_again(slurm):
    slurm.submit("-N2 -w n[1-2]", "ddlaunch --max-restarts 1 saver.py 0")
    slurm.wait_for_log("pid", 2)
    os.kill(parent_of(re.search(r"n2:1\] pid (\d+)", slurm.log())[1]), signal.SIGKILL)
    slurm.wait_for_log("pid", 4)
    assert "first cause: n2 was lost" in slurm.log()


def test_a_pytorch_job_is_preempted_requeues_resumes_and_finishes(slurm):
    (slurm.workdir / "train.py").write_text(TORCH_JOB)
    job = slurm.submit("-N2", "ddlaunch train.py")
    slurm.wait_for_log("from step 0", 2)
    slurm.preempt()
    slurm.hasten(job)
    assert slurm.wait_for_rest(job) == "COMPLETED"
    log = slurm.log()
    step = re.search(r"saved step (\d+)", log)[1]
    assert log.count(f"from step {step}") == 2 and log.count("finished with 3.0 a step") == 2
    assert log.index("from step 0") < log.index("requeueing job") < log.index("run 2 of")
    assert not list(slurm.workdir.glob(".log*"))


@pytest.mark.parametrize(
    ("flags", "srun"), [("", ""), ("--open-mode=append --array=1", "srun -K1")]
)
def test_preempted_ranks_get_one_signal_and_all_of_the_grace_time(slurm, flags, srun):
    launch = "ddlaunch --shutdown-timeout 0.2 --max-restarts 2 saver.py 1"
    job = slurm.submit(f"-N2 --gres=gpu:2 {flags}", f"echo begin; {srun} {launch}; echo next")
    slurm.wait_for_log("pid", 4)
    slurm.preempt()
    slurm.hasten(job)
    assert slurm.wait_for_rest(job) == "COMPLETED"
    log = slurm.log()
    assert log.count("saved after 1 signal") == log.count("resumed") == 4
    assert log.count("begin") == 2 and log.count("next") == 1
    assert "first cause" not in log and "restart" not in log


@pytest.mark.parametrize("srun", ["", "srun"])
def test_a_node_that_slurm_signals_late_gets_no_signal_from_its_peers(slurm, srun):
    slurm.submit("-N2 -w n[1-2] --no-requeue", f"{srun} ddlaunch saver.py 1.5")
    slurm.wait_for_log("pid", 2)
    daemon = int(re.search(r"n2:1\] pid (\d+)", slurm.log())[1])
    while Path(f"/proc/{daemon}/comm").read_text() != "slurmstepd\n":
        daemon = parent_of(daemon)
    with stopped(daemon):
        slurm.preempt()
        slurm.wait_for_log("saving")
        time.sleep(0.5)  # for n1's order to reach n2, where nothing shows that it has
    slurm.wait_for_log("saved after", 2)
    assert slurm.log().count("saved after 1 signal") == 2


def test_no_requeue_is_honoured_and_ranks_that_die_of_the_signal_are_not_blamed(slurm):
    job = slurm.submit(
        "-N3 --no-requeue", "ddlaunch --max-restarts 2 sh -c 'echo up; exec sleep 600'; echo =$?"
    )
    slurm.wait_for_log("up", 3)
    slurm.preempt()
    assert slurm.wait_for_rest(job) != "PENDING" and "=75\n" in slurm.log()
    assert "preempted by Slurm; not requeued: --no-requeue" in slurm.log()
    assert "first cause" not in slurm.log() and "restart" not in slurm.log()


@pytest.mark.parametrize("is_preempted", [False, True])
def test_a_cancelled_job_stays_cancelled(slurm, is_preempted):
    job = slurm.submit("-N2", f"exec ddlaunch saver.py {3 if is_preempted else 0.3}")
    slurm.wait_for_log("pid", 2)
    if is_preempted:
        slurm.preempt()
        slurm.wait_for_log("saving", 2)
    slurm.run("scancel", job)
    assert slurm.wait_for_rest(job) in ("CANCELLED", "PREEMPTED")
    log = slurm.log()
    assert "scancel" in log and "requeueing" not in log
    assert is_preempted or log.count("saved after 1 signal") == 2
    assert not any(is_running(pid) for pid in re.findall(r"pid (\d+)", log))


def test_with_no_grace_time_slurm_requeues_and_the_log_is_kept():
    with Slurm(grace=0) as slurm:
        (slurm.workdir / "saver.py").write_text(SAVER)
        job = slurm.submit("-N2", "exec ddlaunch saver.py 0.3")
        slurm.wait_for_log("pid", 2)
        slurm.preempt()
        slurm.hasten(job)
        assert slurm.wait_for_rest(job) == "COMPLETED"
        log = slurm.log()
        # Slurm's two signals, for the grace time and for its end, come at once.
        assert log.count("saved after") == log.count("resumed") == 2, log
        assert "Slurm will run the job again" in log


def test_a_preempted_salloc_exits_75(slurm):
    launch = slurm.start("salloc", "-Q", "-N2", "ddlaunch", "saver.py", "0")
    assert "pid" in launch.stdout.readline() and "pid" in launch.stdout.readline()
    slurm.preempt()
    assert "not requeued: it is not a batch job" in launch.communicate(timeout=60)[1]
    assert launch.returncode == 75


def test_the_time_limit_requeues_only_a_program_that_saves_and_advances(slurm):
    def submit(node, program):
        return slurm.submit(f"-w {node} -t1 -o {node}", f"ddlaunch --save-before 54 {program}")

    good = submit("n1", "saver.py 0 talk")
    stuck = submit("n2", "sh -c 'trap exit TERM; sleep 600 & wait'")
    unsaved = submit("n3", "sh -c 'while echo step; do sleep 0.1; done'")
    logs = [slurm.workdir / node for node in ("n1", "n2", "n3")]
    wait_until(lambda: all(log.exists() and "time limit" in log.read_text() for log in logs))
    assert [slurm.wait_for_rest(job) for job in (good, stuck, unsaved)] == [
        "PENDING",
        "FAILED",
        "FAILED",
    ]
    assert "saved after 1 signal" in logs[0].read_text()
    assert "not requeued: the ranks printed nothing" in logs[1].read_text()
    assert "not requeued: a rank was killed instead of saving" in logs[2].read_text()


@pytest.mark.skipif(not shutil.which("ddtrain"), reason="needs ddtrain")
def test_a_preempted_ddtrain_job_ends_with_the_undisturbed_adapter(slurm):
    write_model(slurm.workdir / "model")
    write_samples(slurm.workdir / "data.jsonl", 23)
    steps = 150
    calm = ["ddlaunch", "--nproc-per-node=2", *command(out="calm", steps=steps)]
    run(*calm, cwd=slurm.workdir, env={**os.environ, "HOME": str(slurm.dir)})
    # The first run is held in mid-course until Slurm's own signals wake it.
    (slurm.workdir / "hold").write_text(
        'if [ -z "$SLURM_RESTART_COUNT" ]; then\n'
        "  (until [ -s out/metrics.jsonl ]; do sleep 0.01; done; kill -STOP $$; echo held) &\n"
        "fi\n"
        'exec "$@"\n'
    )
    job = slurm.submit("-N2", " ".join(["ddlaunch", "sh", "hold", *command(steps=steps)]))
    slurm.wait_for_log("held", 2)
    slurm.preempt()
    slurm.hasten(job)
    assert slurm.wait_for_rest(job) == "COMPLETED"
    assert 0 < int(re.search(r"resum\D*(\d+)", slurm.log())[1]) < steps
    adapters = [slurm.workdir / out / "adapter_model.safetensors" for out in ("calm", "out")]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()


@pytest.mark.skipif(not shutil.which("ddtrain"), reason="needs ddtrain")
def test_ddtrain_is_requeued_at_the_time_limit_only_with_a_new_checkpoint(slurm):
    write_model(slurm.workdir / "model")
    write_samples(slurm.workdir / "data.jsonl", 23)
    (slurm.workdir / "ddtrain").write_text("#!/bin/sh\nwhile echo stuck; do sleep 1; done\n")
    (slurm.workdir / "ddtrain").chmod(0o755)
    launch = f"ddlaunch --save-before 51 '--workdir=~/{slurm.workdir.name}'"
    good = slurm.submit("-t1", " ".join([launch, *command(steps=10**6)]))
    stuck = slurm.submit("-t1 -o stuck", f"{launch} ./ddtrain --out elsewhere")
    slurm.wait_for_log("requeueing")
    assert [slurm.wait_for_rest(job) for job in (good, stuck)] == ["PENDING", "FAILED"]
    assert "this run has added no checkpoint" in (slurm.workdir / "stuck").read_text()


def test_the_doctor_examines_the_allocation(slurm):
    flags = ["--env", "PYTHON_EXEC=/usr/bin/python3", "--env", "PATH=/usr/bin:/bin"]
    result = salloc(slurm, "-N2", "ddlaunch", "doctor", *flags)
    assert re.search(r"ok +launch +n\[1-2\]: ", result.stdout)
    assert re.search(r"ok +firewall +n\[1-2\]: ", result.stdout)
