"""The CUDA backend: each test runs on a real GPU, if there is one, and on the stand-in."""

import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from gpu.kit import SMALL, TWO_RANKS, command, ddtrain, has_gpu
from harness import run
from launching import Job
from numerics import kit
from numerics import test_parity as parity


@pytest.mark.parametrize(("dtype", "layout"), [("bf16", ""), ("bf16", "padded"), ("fp8", "")])
def test_selfcheck_passes(gpu, dtype, layout, monkeypatch):
    monkeypatch.setenv("DDLORA_ATTENTION", layout)
    said = ddtrain("selfcheck", dtype=dtype).stdout
    print(said)
    assert said.endswith("all checks passed\n")


def test_selfcheck_goes_on_after_a_product_is_refused(stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_NO_BIAS", "1")
    said = ddtrain("selfcheck", dtype="f32", status=1).stdout
    assert "f32[1,96] = f32[1,144] f32[96,144]^T + bias (strides 104, 152 and 192" in said
    assert re.search("FAILED  exact linear.*\n  ok      embed", said)


def test_a_whole_model_shows_a_tenth_too_much_in_fp8(stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULTY_FP8", "100")
    assert "FAILED  tiny Llama: " in ddtrain("selfcheck", dtype="fp8", status=1).stdout


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_products_go_to_the_fastest_algorithm_unless_runs_must_repeat(stand_in, dtype, monkeypatch):
    """The samples differ in length, which the stand-in's last algorithm refuses."""
    monkeypatch.setenv("DDLORA_PRODUCTS", "report")
    kit.write_model(Path("model"), **SMALL, num_hidden_layers=1)
    rows = [{"input_ids": [7] * (13 + at % 3)} for at in range(60)]
    Path("data.jsonl").write_text(json.dumps(rows))
    said = ddtrain(dtype=dtype, steps=14, batch=20).stderr
    winners = set(re.findall(r"by algorithm (\d) of 3", said))
    assert winners == ({"2"} if dtype == "bf16" else set())


@pytest.mark.parametrize(
    ("dtype", "layout", "loss_error", "norm_error"),
    [
        ("f32", "", 1e-5, 1e-4),
        ("bf16", "", 5e-3, 5e-2),
        ("bf16", "padded", 5e-3, 5e-2),
        ("fp8", "", 3e-2, 2e-1),
    ],
)
def test_training_follows_pefts(gpu, dtype, layout, loss_error, norm_error, monkeypatch):
    monkeypatch.setenv("DDLORA_ATTENTION", layout)
    count, longest = (24, 700) if gpu == "real" else (3, 150)
    rows = kit.write_samples(Path("data.jsonl"), count, longest=longest)
    losses, norms = parity.train_with_peft(parity.new_adapter("start", r=16), rows)
    schedule = {"steps": parity.STEPS, "warmup": parity.WARMUP, "lr": parity.LR}
    ddtrain(init_adapter="start", batch=count, dtype=dtype, **schedule)
    np.testing.assert_allclose(kit.column("loss"), losses, rtol=loss_error)
    np.testing.assert_allclose(kit.column("grad_norm"), norms, rtol=norm_error)


def test_a_weight_larger_than_the_staging_buffers_arrives_whole(gpu):
    kit.write_model(Path("model"), **SMALL, vocab_size=140_001)
    rows = [dict.fromkeys(["input_ids", "labels"], [5, 70_000, 140_000, 65_535, 65_536])]
    Path("data.jsonl").write_text(json.dumps(rows))
    ddtrain(steps=1)
    expected = parity.mean_loss(parity.base_model(), rows).item()
    assert kit.column("loss") == [pytest.approx(expected, rel=1e-5)]


def test_fp8_learns_as_bf16_does(real):
    kit.write_samples(Path("data.jsonl"), 2000)
    ends = {}
    for dtype in ("bf16", "fp8"):
        ddtrain(dtype=dtype, out=dtype, steps=100, batch=8)
        losses = np.reshape(kit.column("loss", dtype), (10, -1)).mean(1)
        print(dtype, losses.round(3))
        ends[dtype] = losses[-1]
        assert losses[-1] < 0.8 * losses[0]
    assert ends["fp8"] == pytest.approx(ends["bf16"], rel=0.05)


def test_two_ranks_make_the_same_run_as_one_and_resume_from_one_disk(gpu):
    options = {"steps": 4, "dropout": 0.1, "save_every": 2}
    ddtrain(out="alone", **options)
    own_disk = ["sh", "-c", 'exec "$@" --out="disk$RANK"', "sh"]
    both = ["ddlaunch", *TWO_RANKS, *own_disk, *command(out=None, **options)]
    run(*both)
    kit.assert_same_run("disk0", "alone")
    kit.assert_same_run("disk0", "disk1", exactly=True)

    for path in [kit.checkpoints("disk0")[-1], *kit.checkpoints("disk1")]:
        path.unlink()
    assert "resuming after step 2" in run(*both).stderr
    kit.assert_same_run("disk1", "alone")


def ranks_that_say_their_pids(folder):
    """Each outlives its ddtrain, so that the launcher does not hurry to stop the other."""
    linger = '"$@" & echo "rank $RANK is $!"; wait $!; echo "rank $RANK ended with $?"; sleep 600'
    # Were pytest killed, the job would stay on the GPU and spoil the timings that follow.
    with_pytest = ["setpriv", "--pdeathsig=KILL"]
    ranks = [*TWO_RANKS, "sh", "-c", linger, "sh", *command(steps=10**6)]
    job = Job(folder, *ranks, before=with_pytest)
    return job, lambda: [int(job.wait_for(rf"rank {rank} is (\d+)\n")[0]) for rank in (0, 1)]


def test_a_dead_peer_ends_a_rank_with_a_message(gpu, tmp_path):
    job, pids = ranks_that_say_their_pids(tmp_path)
    with job:
        job.wait_for("step 2/")
        os.kill(pids()[1], signal.SIGKILL)
        assert job.wait_for(r"rank 0 ended with (\d+)\n") != ["0"]
        job.wait_for("lost a peer: NCCL: ")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("STAND_IN_FAILING_QUERY=12", "ddtrain: GPU 0: uncorrectable NVLink error"),
        ("STAND_IN_NO_ROOM_FOR_NCCL=1", "ddtrain: NCCL: unhandled cuda error"),
    ],
)
def test_a_gpu_that_fails_in_a_collective_does_not_blame_its_peers(stand_in, setting, cause):
    healthy, faulty = kit.run_ranks(command(steps=9), ["env", setting, *command(steps=9)], status=1)
    assert cause in faulty and "lost a peer" not in faulty
    assert "lost a peer" in healthy


def test_a_rank_that_waits_for_a_stalled_peer_can_be_stopped_and_saves(gpu, tmp_path):
    job, pids = ranks_that_say_their_pids(tmp_path)
    with job:
        job.wait_for("step 2/")
        os.kill(pids()[1], signal.SIGSTOP)
        try:
            os.kill(pids()[0], signal.SIGTERM)
            job.wait_for("rank 0 ended")
        finally:
            os.kill(pids()[1], signal.SIGKILL)
    assert kit.saved_steps()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"head_dim": 24}, "head size is 24, and on a GPU it must be a multiple of 16"),
        ({"head_dim": 144}, "head size is 144"),
        ({"intermediate_size": 100}, "[100, 64], and on a GPU its sizes must be multiples of 8"),
    ],
)
def test_a_shape_that_the_kernels_cannot_take_is_refused(stand_in, change, cause):
    kit.write_model(Path("model"), **{**SMALL, **change})
    assert cause in ddtrain(status=1).stderr


@pytest.mark.parametrize(
    ("setting", "dtype", "cause"),
    [
        ("STAND_IN_FAULTY=20", "bf16", "stand-in 0 fails the check 'linear, three parts'"),
        (
            "STAND_IN_FAULTY_FP8=30",
            "fp8",
            "'linear, three parts' (see ddtrain selfcheck): y is off",
        ),
        ("DDLORA_PRODUCTS=timed", "bf16", "the choices are 'untimed' and 'report'"),
        ("STAND_IN_CAPABILITY=75", "bf16", "capability 7.5, and training needs 8.0 or more"),
        ("STAND_IN_CAPABILITY=86", "fp8", "capability 8.6, and --dtype fp8 needs 8.9 or more"),
        ("STAND_IN_GPUS=0", "bf16", "no CUDA-capable device"),
        ("STAND_IN_MIB=1000", "f32", "not enough memory on stand-in 0"),
        ("STAND_IN_MIB=8", "f32", "GPU 0: out of memory"),
        ("DDLORA_ATTENTION=paded", "bf16", "the only choice is 'padded'"),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_the_run(stand_in, setting, dtype, cause, monkeypatch):
    monkeypatch.setenv(*setting.split("="))
    assert cause in ddtrain(dtype=dtype, status=1).stderr
    assert not Path("out/metrics.jsonl").exists()


def test_the_plan_leaves_nccl_what_it_takes(stand_in, monkeypatch):
    """Beside the headroom and cuBLASLt's workspace, NCCL leaves 60 MiB."""
    kit.write_model(Path("model"), **SMALL, vocab_size=32_000)
    monkeypatch.setenv("STAND_IN_MIB", "8192")
    monkeypatch.setenv("STAND_IN_NCCL_MIB", str(8192 - 1536 - 32 - 60))
    alone = ddtrain(out="alone", steps=1, batch=32).stderr
    together = kit.run_ranks(*2 * [command(steps=1, batch=32)])[0]
    planned = [int(re.search(r"(\d+) MiB planned", said)[1]) for said in (together, alone)]
    assert planned[0] <= 60 < planned[1]


def test_bench_plans_after_nccl_has_taken_its_share(stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_NCCL_MIB", "7000")
    tiny = command("bench", shape="smollm2-135m", layers=1, seq_len=2, steps=1)
    assert "but this rank has 0 MiB" in kit.run_ranks(tiny, tiny, status=1)[0]


def test_an_nccl_that_hides_network_errors_is_refused(stand_in):
    rank = ["env", "STAND_IN_NCCL=21805", *command(steps=1)]
    for said in kit.run_ranks(rank, rank, status=1):
        assert "the NCCL that was found is 2.18, and 2.19 or later is needed" in said


@pytest.mark.parametrize(
    ("capability", "version", "status"), [(89, 120100, 1), (89, 120103, 0), (90, 120100, 0)]
)
def test_fp8_on_ada_needs_a_later_cublaslt(stand_in, capability, version, status, monkeypatch):
    monkeypatch.setenv("STAND_IN_CAPABILITY", str(capability))
    monkeypatch.setenv("STAND_IN_CUBLASLT", str(version))
    said = ddtrain(dtype="fp8", steps=1, batch=1, status=status).stderr
    assert ("is 12.1.0, and --dtype fp8 on stand-in 0 needs 12.1.3" in said) == bool(status)


@pytest.mark.parametrize(
    ("gpus", "rank", "said"),
    [(4, 2, "stand-in 2, "), (1, 2, "stand-in 0, "), (2, 2, "local rank 2 has no GPU")],
)
def test_a_rank_opens_only_its_own_gpu(stand_in, gpus, rank, said):
    env = {**os.environ, "STAND_IN_GPUS": str(gpus), "LOCAL_RANK": str(rank)}
    tiny = command("bench", shape="smollm2-135m", layers=1, seq_len=2, steps=1)
    result = run(*tiny, env=env, status=None)
    assert said in result.stdout + result.stderr


def test_without_a_driver_the_real_module_loads_and_says_so():
    if has_gpu() or not (kit.BUILD / "trainer/cuda/ddlora-cuda.la").exists():
        pytest.skip("needs the CUDA backend and no GPU")
    assert re.search("no NVIDIA driver|CUDA: ", ddtrain("selfcheck", status=1).stderr)
