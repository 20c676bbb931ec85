"""Whatever interrupts a run, the same command ends with the undisturbed run's result."""

import fcntl
import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import xxhash

from harness import DEADLINE, run, wait_until
from numerics import kit

LONG = {"steps": 150, "dropout": 0.1, "eval_data": "held.jsonl", "eval_every": 7, "lr": 3e-4}
FIXTURES = Path(__file__).parent / "fixtures"


def interrupt(signal_number, status, step=20, **options):
    with kit.ranks(kit.command(**LONG, **options)) as (rank,):
        rank.pass_step(step)
        rank.send_signal(signal_number)
        return rank.finish(status)


def assert_resumes_exactly(**options):
    said = kit.train(**LONG, **options).stderr
    kit.train(out="undisturbed", **LONG, **options)
    kit.assert_same_run("out", "undisturbed", exactly=True)
    timeless = [[{**line, "seconds": 0} for line in kit.metrics(o)] for o in ("out", "undisturbed")]
    assert timeless[0] == timeless[1]
    return said


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16", "threads": 2}])
def test_term_saves_the_last_step_and_the_run_resumes_bit_for_bit(options):
    said = interrupt(signal.SIGTERM, 75, **options)
    (step,) = kit.saved_steps()
    assert f"saved step {step} in out" in said
    assert kit.column("step")[-1] == step
    assert kit.adapter()
    assert f"resuming after step {step} of 150" in assert_resumes_exactly(**options)


def test_a_closed_terminal_saves_too_but_under_nohup_the_run_goes_on():
    assert "saved step" in interrupt(signal.SIGHUP, 75)
    with kit.ranks(["nohup", *kit.command(out="kept", **LONG)]) as (rank,):
        rank.pass_step(5)
        rank.send_signal(signal.SIGHUP)
        rank.finish()


def test_after_a_kill_it_resumes_from_the_last_regular_save():
    interrupt(signal.SIGKILL, -signal.SIGKILL, step=33, save_every=10)
    assert kit.saved_steps()[-1] % 10 == 0
    Path("out/checkpoints/step-00000040.ckpt.0123456789abcdef.tmp").write_text("half")
    assert "resuming after step" in assert_resumes_exactly(save_every=10)
    assert [path.name for path in sorted(Path("out/checkpoints").iterdir())] == [
        f"step-00000{step}.ckpt" for step in (130, 140, 150)
    ]


def test_it_saves_by_time():
    kit.train(save_every="1ms", **LONG)
    assert len(kit.saved_steps()) == 3


def test_usr1_on_any_rank_saves_and_goes_on():
    with kit.ranks(*[kit.command(**LONG)] * 2) as (first, second):
        first.pass_step(5)
        second.send_signal(signal.SIGUSR1)
        said = first.finish()
        second.finish()
    asked, last = kit.saved_steps()
    assert f"saving step {asked}, as asked" in said
    assert last == 150


@pytest.mark.parametrize("threads", [1, 2])
def test_signals_do_not_corrupt_the_computation(threads):
    """These shapes reach the kernels of oneDNN that keep their stack in the heap."""
    kit.write_model(Path("model"), hidden_size=128, intermediate_size=256)
    options = {"rank": 128, "steps": 8, "batch": 1, "threads": threads}
    with kit.ranks(kit.command(**options)) as (rank,):
        rank.pass_step(1)
        while rank.poll() is None:
            rank.send_signal(signal.SIGUSR1)
            time.sleep(0.0001)
        rank.finish()
    kit.train(out="undisturbed", **options)
    kit.assert_same_run("out", "undisturbed", exactly=True)


def test_term_does_not_wait_for_a_frozen_peer():
    with kit.ranks(*[kit.command(**LONG)] * 2) as (first, second):
        first.pass_step(5)
        second.send_signal(signal.SIGSTOP)
        os.waitpid(second.pid, os.WUNTRACED)
        os.set_blocking(first.stdout.fileno(), False)
        first.stdout.read()
        with pytest.raises(subprocess.TimeoutExpired):
            first.wait(0.2)
        first.terminate()
        first.finish(75)
    assert kit.saved_steps() == kit.column("step")[-1:]


@contextmanager
def held_after_step_1():
    """A run whose stdout is a full pipe, and that pipe's other end."""
    unread, full = os.pipe()
    os.write(full, bytes(fcntl.fcntl(full, fcntl.F_GETPIPE_SZ)))
    pipes = {"stdout": full, "stderr": subprocess.PIPE}
    with subprocess.Popen(kit.command(), **pipes) as rank, open(unread) as reader:
        os.close(full)
        events = Path("out/tensorboard")
        wait_until(lambda: any(b"train/loss" in f.read_bytes() for f in events.glob("*[0-9]")))
        yield rank, reader


def test_term_does_not_wait_for_a_stalled_reader():
    with held_after_step_1() as (rank, _):
        rank.terminate()
        assert rank.wait(DEADLINE) == 75
    assert kit.saved_steps() == [1]


def test_term_while_waiting_for_the_others_to_start_just_exits():
    with kit.ranks(kit.command(), ["sleep", "600"]) as (first, _):
        assert b"23 samples" in first.stderr.readline()
        first.terminate()
        first.finish(75)


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_save_when_a_peer_dies_even_if_it_was_the_writer(victim):
    with kit.ranks(*[kit.command(**LONG)] * 3) as started:
        started[0].pass_step(20)
        started.pop(victim).kill()
        for survivor in started:
            assert "lost a peer" in survivor.finish(1).splitlines()[-1]
    assert kit.saved_steps()[-1] >= 19
    kit.run_ranks(*[kit.command(**LONG)] * 2)
    kit.train(out="undisturbed", **LONG)
    kit.assert_same_run("out", "undisturbed")


def test_the_newest_copy_on_any_node_is_used():
    interrupt(signal.SIGTERM, 75, step=2, out="older")
    shutil.copytree("older", "newer")
    interrupt(signal.SIGTERM, 75, step=kit.saved_steps("older")[-1] + 1, out="newer")
    step = kit.saved_steps("newer")[-1]
    said = kit.run_ranks(*(kit.command(out=disk, **LONG) for disk in ["empty", "older", "newer"]))
    assert f"resuming after step {step} " in said[0]
    kit.train(out="undisturbed", **LONG)
    for disk in ["empty", "older", "newer"]:
        kit.assert_same_run(disk, "undisturbed")


def test_a_resumed_run_needs_no_more_memory_than_a_new_one(monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "quarantine_size_mb=0", prepend=":")
    kit.write_model(Path("model"), hidden_size=128, intermediate_size=256)

    def resident_bytes():
        """Of the rank that is sent the checkpoint, once it has taken a step."""
        argv = kit.command(rank=1024, steps=1000, batch=2)
        with kit.ranks(argv, argv) as (first, second):
            first.stdout.readline()
            pages = int(Path(f"/proc/{second.pid}/statm").read_text().split()[1])
            first.terminate()
            first.finish(75)
        return pages * resource.getpagesize()

    new, resumed = resident_bytes(), resident_bytes()
    assert resumed < new + kit.checkpoints()[-1].stat().st_size / 3


def test_saving_takes_no_memory_and_holds_just_the_step_that_it_names(monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "quarantine_size_mb=0", prepend=":")
    kit.write_model(Path("model"), hidden_size=128, intermediate_size=256)
    options = {"rank": 1024, "batch": 1, "schedule": "constant", "warmup": 0}

    def peak_bytes(**more):
        with kit.ranks(kit.command(steps=1000, **options, **more)) as (rank,):
            rank.pass_step(4)
            status = Path(f"/proc/{rank.pid}/status").read_text()
            rank.kill()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    saving, idle = peak_bytes(save_every=1), peak_bytes(out="idle")
    regular = kit.checkpoints()[-1].read_bytes()
    assert saving < idle + len(regular) / 3
    kit.train(out="ended", steps=kit.saved_steps()[-1], **options)
    vectors = slice(-len(regular) * 99 // 100, -16)
    assert regular[vectors] == kit.checkpoints("ended")[-1].read_bytes()[vectors]


def flip_a_bit(data):
    return data[:9000] + bytes([data[9000] ^ 1]) + data[9001:]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda data: data[:-1], lambda data: b""])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(damage):
    kit.train(save_every=70, **LONG)
    last = kit.checkpoints()[-1]
    last.write_bytes(damage(last.read_bytes()))
    said = assert_resumes_exactly()
    assert f"damaged checkpoint {last}" in said
    assert "resuming after step 140" in said


def assert_refused(cause, **options):
    before = kit.contents("out")
    said = kit.train(status=1, **options).stderr
    assert cause in said
    assert kit.contents("out") == before
    return said


def test_it_does_not_start_over_on_top_of_earlier_work():
    kit.train()
    kit.checkpoints()[0].write_text("damaged")
    assert_refused("holds an adapter but no sound checkpoint")
    Path("out/adapter_model.safetensors").unlink()
    assert_refused("every checkpoint in out/checkpoints is damaged")
    kit.checkpoints()[0].unlink()
    Path("out/metrics.jsonl").write_text('{"accuracy": 0.9}\n')
    assert_refused("another program's metrics.jsonl")


def test_a_checkpoint_that_may_not_be_read_is_not_taken_for_damaged():
    kit.train(steps=4, save_every=2)
    before = kit.contents("out")
    newest = kit.checkpoints()[-1]
    newest.chmod(0)
    unlike_root = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    said = run(*unlike_root, *kit.command(steps=4), status=1).stderr
    assert f"cannot open {newest}: Permission denied" in said and "damaged" not in said
    newest.chmod(0o644)
    assert kit.contents("out") == before


def test_a_run_killed_before_its_first_save_starts_again():
    interrupt(signal.SIGKILL, -signal.SIGKILL)
    assert "resuming" not in assert_resumes_exactly()


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"model": "other"}, "the model's weights was"),
        ({"data": "held.jsonl"}, "--data (as tokens) was"),
        ({"rank": 8, "seed": 3}, "--rank was 16 and is now 8; --seed was 0 and is now 3"),
        ({"targets": "mlp"}, "--targets was"),
        ({"lr": 0.01}, "--lr was 0.003 and is now 0.01"),
        ({"batch": 4}, "--batch was 5"),
        ({"steps": 3}, "may grow but not shrink"),
    ],
)
def test_a_changed_run_is_refused_with_the_difference_and_the_way_out(change, difference):
    kit.write_model(Path("other"), seed=1)
    kit.train(steps=4)
    assert "--init-adapter out and another --out" in assert_refused(
        difference, **{"steps": 4, **change}
    )


def test_steps_may_grow_and_a_finished_run_is_left_as_it_is():
    kit.train(steps=4, schedule="constant")
    kit.train(steps=9, schedule="constant")
    assert kit.train(steps=9, schedule="constant").stdout == ""
    kit.train(out="undisturbed", steps=9, schedule="constant")
    kit.assert_same_run("out", "undisturbed", exactly=True)


def written_times():
    files = kit.contents("out").keys() - {Path("out/.lock")}
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def test_a_finished_run_rewrites_no_sound_file():
    options = {"steps": 4, "eval_data": "held.jsonl", "eval_every": 3}
    kit.train(**options)
    before = written_times()
    kit.train(**options)
    assert written_times() == before


@pytest.mark.parametrize(
    "pattern", ["adapter_model.safetensors", "adapter_config.json", "metrics.jsonl", "*/events.*"]
)
def test_a_finished_run_mends_a_file_that_is_missing_or_damaged(pattern):
    kit.train(steps=2)
    [checkpoint], [path] = kit.checkpoints(), Path("out").glob(pattern)
    sound, written = path.read_bytes(), written_times()[checkpoint]
    for damaged in (None, sound[:-1] + bytes([sound[-1] ^ 1]), sound[:-1], sound + b" "):
        path.unlink()
        if damaged:
            path.write_bytes(damaged)
        kit.train(steps=2)
        [path] = Path("out").glob(pattern)
        assert path.read_bytes() == sound
    assert written_times()[checkpoint] == written


def test_a_finished_run_keeps_an_evaluation_that_is_added_later():
    kit.train(steps=2)
    kit.train(steps=2, eval_data="held.jsonl")
    loss = kit.metrics()[-1]["eval_loss"]
    kit.train(steps=2)
    assert kit.metrics()[-1]["eval_loss"] == loss


def test_other_held_out_data_is_scored_anew_and_not_compared_with_the_old():
    kit.train(out="fresh", steps=2, eval_data="data.jsonl")
    expected = kit.metrics("fresh")[-1]["eval_loss"]
    assert " before, " in kit.train(steps=2, eval_data="held.jsonl").stderr
    said = kit.train(steps=2, eval_data="data.jsonl").stderr
    assert "--eval-data has changed" in said and f"held-out loss: {expected:.4f}\n" in said
    assert kit.metrics()[-1]["eval_loss"] == expected
    kit.train(steps=3)
    said = kit.train(steps=4, eval_data="data.jsonl").stderr
    assert "held-out loss: " in said and " before, " not in said and "has changed" not in said
    kit.train(steps=5)
    assert "--eval-data has changed" in kit.train(steps=5, eval_data="held.jsonl").stderr


def test_a_new_run_starts_from_an_adapter():
    kit.train(eval_data="held.jsonl", rank=3, alpha=5, targets="o,down")
    kit.train(eval_data="held.jsonl", out="next", init_adapter="out", lr=0.01)
    assert kit.metrics("next")[0]["initial_eval_loss"] == kit.metrics()[-1]["eval_loss"]
    assert "has --rank 3" in kit.train(out="bad", init_adapter="out", rank=4, status=1).stderr


def test_a_second_live_run_is_refused():
    with kit.ranks(kit.command(**LONG)) as (first,):
        first.pass_step(1)
        assert "another run is writing to out" in kit.train(status=1, **LONG).stderr
        first.finish()
    assert kit.column("step") == list(range(1, 151))


def test_a_restart_outwaits_the_lock_that_a_file_server_keeps_for_a_crashed_host():
    kit.train(steps=2, env={"DDLAUNCH_HOST": "crashed"})
    restart = ["env", "TORCHELASTIC_RESTART_COUNT=1", *kit.command()]
    with Path("out/.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert_refused("It is on crashed; if that machine is down, remove out/.lock")
        same_host = {**os.environ, "DDLAUNCH_HOST": "crashed"}
        assert "another run is writing" in run(*restart, env=same_host, status=1).stderr
        with kit.ranks(restart) as (rank,):
            assert any(b"crashed still has the lock on out" in line for line in rank.stderr)
            lock.close()
            assert "resuming after step 2" in rank.finish()


def test_a_full_disk_keeps_the_last_good_checkpoint_and_says_so():
    interrupt(signal.SIGTERM, 75)
    (good,) = kit.checkpoints()
    before, limit = good.read_bytes(), (50_000, 50_000)
    result = run(
        *kit.command(save_every=10, **LONG),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
        status=1,
    )
    assert "cannot save step 140 (the last good save is kept)" in result.stderr
    assert "step 150/150" in result.stdout
    assert list(good.parent.iterdir()) == [good]
    assert good.read_bytes() == before
    assert_resumes_exactly()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small disk")
@pytest.mark.parametrize("room", [2.9, 3.6, 4.5])
def test_older_checkpoints_give_way_on_a_full_disk(room):
    """The room is counted in checkpoints, and the adapter takes a third of one."""
    options = {"steps": 12, "rank": 128, "save_every": 2}
    kit.train(out="undisturbed", **options)
    size = int(room * kit.checkpoints("undisturbed")[0].stat().st_size)
    Path("disk").mkdir()
    script = f'mount -t tmpfs -o size={size} tmpfs disk && "$@" && cp -r disk out'
    result = run(
        "unshare", "--mount", "sh", "-c", script, "sh", *kit.command(out="disk", **options)
    )
    assert "cannot save" not in result.stderr
    assert kit.saved_steps()[-1] == 12
    kit.assert_same_run("out", "undisturbed", exactly=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small disk")
def test_a_full_disk_never_costs_the_last_sound_checkpoint():
    kit.train(steps=6, save_every=2)
    _, sound, damaged = kit.checkpoints()
    damaged.write_bytes(flip_a_bit(damaged.read_bytes()))
    kit.checkpoints()[0].write_text("too small to make room")
    Path("disk").mkdir()
    script = """mount -t tmpfs -o size=2m tmpfs disk && cp -r out/. disk
        cat /dev/zero > disk/filler; "$@"; cp -r disk after"""
    argv = kit.command(out="disk", steps=9, save_every=2)
    said = run("unshare", "--mount", "sh", "-c", script, "sh", *argv).stderr
    assert "cannot save step 9 (the last good save is kept)" in said
    assert kit.checkpoints("after")[0].read_bytes() == sound.read_bytes()


@pytest.mark.parametrize("folder", ["out", "out/checkpoints"])
def test_a_run_whose_folder_was_removed_still_saves(folder):
    with kit.ranks(kit.command(**LONG)) as (rank,):
        rank.pass_step(5)
        Path(folder).rename("removed")
        rank.finish()
    assert kit.saved_steps() == [150]
    assert kit.column("step") == list(range(1, 151))


def test_a_forgotten_run_leaves_alone_the_one_that_replaced_its_folder():
    kit.train(out="new")
    with held_after_step_1() as (forgotten, reader):
        shutil.rmtree("out")
        Path("new").rename("out")
        before = kit.contents("out")
        reader.close()
        assert b"now belongs to another run" in forgotten.stderr.read()
        assert forgotten.wait(DEADLINE) == 1
    assert kit.contents("out") == before


def test_the_adapter_in_out_follows_the_checkpoints():
    with kit.ranks(kit.command(save_every=5, **LONG)) as (rank,):
        wait_until(Path("out/adapter_model.safetensors").exists)
        assert rank.poll() is None


def test_the_format_is_as_documented():
    kit.train(steps=3, eval_data="held.jsonl")
    data = kit.checkpoints()[0].read_bytes()
    magic, version, length = struct.unpack_from("<8sII", data)
    assert (magic, version, length % 8) == (b"DDLORACK", 1, 0)
    assert data[-16:] == xxhash.xxh3_128_digest(data[:-16])
    header = json.loads(data[16 : 16 + length])
    records = np.frombuffer(data, "<f8", 4 * 7, 16 + length).reshape(4, 7)
    np.testing.assert_allclose(records[1:, 0], kit.column("loss"))
    assert records[0, 6] == pytest.approx(kit.metrics()[0]["initial_eval_loss"])
    values, _, squares = np.frombuffer(data[16 + length + records.nbytes : -16], "<f4").reshape(
        3, header["parameters"]
    )
    tensors = kit.adapter()
    in_order = [
        tensors[f"base_model.model.{module}.lora_{half}.weight"].reshape(rows * columns)
        for module, half, rows, columns in header["tensors"]
    ]
    assert np.array_equal(values, np.concatenate(in_order))
    assert (squares > 0).all()


def test_a_later_format_is_refused_and_not_passed_over():
    kit.train(save_every=2)
    last = kit.checkpoints()[-1]
    data = last.read_bytes()[:8] + struct.pack("<I", 2) + last.read_bytes()[12:-16]
    last.write_bytes(data + xxhash.xxh3_128_digest(data))
    assert_refused("format version 2")


def test_a_checkpoint_of_format_1_still_resumes():
    """The fixture is step 3 of this very run."""
    options = {"steps": 6, "rank": 1, "targets": "v", "dropout": 0.1, "schedule": "constant"}
    Path("out/checkpoints").mkdir(parents=True)
    shutil.copy(FIXTURES / "format-1.ckpt", "out/checkpoints/step-00000003.ckpt")
    assert "resuming after step 3" in kit.train(**options).stderr
    kit.train(out="undisturbed", **options)
    kit.assert_same_run("out", "undisturbed")
