"""The command as a user meets it: defaults, refusals, the memory plan and what it shows."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import termios
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import is_sanitized, run
from numerics import kit


def test_defaults():
    rows = kit.write_samples(Path("data.jsonl"), 70)
    run("ddtrain", "--model", "model", "--data", "data.jsonl", "--out", "out", "--device", "cpu")
    assert kit.column("lr") == pytest.approx([2e-4, 2e-4, 1e-4])
    assert sum(kit.column("tokens")) == sum(len(row["input_ids"]) for row in rows)
    assert list(kit.metrics()[0]) == ["step", "loss", "grad_norm", "lr", "tokens", "seconds"]
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (16, 32, 0)
    assert len(config["target_modules"]) == 7


def test_epochs_and_evaluations():
    kit.train(epochs=2.2, eval_data="held.jsonl", eval_every=4)
    assert len(kit.metrics()) == 11
    assert [line["step"] for line in kit.metrics() if "eval_loss" in line] == [4, 8, 11]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--lr", "fast"], "--lr: 'fast'"),
        (["--rank=0"], "--rank: "),
        (["--schedule", "steep"], "not one of constant|linear|cosine"),
        (["--save-every", "1.5"], "--save-every: "),
        (["--steps", "3", "--epochs", "1"], "not both"),
        (["--prompt-field", "q"], "go together"),
        (["--out="], "the value is empty"),
        (["--prompt", "hello"], "unknown option --prompt"),
        (["stray"], "unexpected argument stray"),
        (["--seed"], "a value must follow --seed"),
    ],
)
def test_a_wrong_option_is_a_usage_error(words, cause):
    assert cause in run(*kit.command(), *words, status=2).stderr
    assert not Path("out").exists()


def test_help_fits_each_command():
    assert "--save-every" in run("ddtrain", "--help").stdout
    generate = run("ddtrain", "generate", "--help").stdout
    assert "--max-tokens" in generate and "--save-every" not in generate
    assert "needs --model, --data and --out" in run("ddtrain", status=2).stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "qwen2"}, "model_type 'qwen2' is not supported"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_type 'yarn'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor must be"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": "32"}, "hidden_size must be"),
        ({"intermediate_size": 50}, "gate_proj.weight does not have the shape"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"num_hidden_layers": 1}, "the tensor model.layers.1."),
    ],
)
def test_a_model_that_we_do_not_compute_is_refused_by_name(change, cause):
    Path("model/config.json").write_text(json.dumps({**kit.TINY, **change}))
    assert cause in kit.train(status=1).stderr


def test_integer_weights_are_refused():
    weights = load_file("model/model.safetensors")
    weights["model.norm.weight"] = np.ones(32, np.int8)
    save_file(weights, "model/model.safetensors")
    assert "model.norm.weight has the type I8" in kit.train(status=1).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"targets": "q_proj,c_attn"}, "cannot adapt 'c_attn'"),
        ({"dtype": "fp8"}, "fp8 needs a GPU"),
        ({"seq_len": 5000}, "max_position_embeddings, 1024"),
        ({"out": "data.jsonl"}, "cannot make the folder data.jsonl"),
        ({"eval_data": "model/config.json"}, "model/config.json"),
    ],
)
def test_what_cannot_work_is_refused_before_training(options, cause):
    result = kit.train(status=1, **options)
    assert cause in result.stderr.splitlines()[-1]
    assert result.stdout == ""


def test_asking_for_a_gpu_that_is_not_there_never_falls_back_to_the_cpu():
    said = kit.train(device="cuda", env={"CUDA_VISIBLE_DEVICES": ""}, status=1).stderr
    assert re.search("cuda|GPU", said, re.IGNORECASE)


def test_less_memory_means_recomputation_and_the_same_run_or_else_a_refusal():
    kit.write_model(Path("model"), num_hidden_layers=6, intermediate_size=512)
    kit.write_samples(Path("data.jsonl"), 8, longest=400)
    options = {"steps": 3, "dropout": 0.1}

    def plan(**more):
        said = kit.train(**options, **more).stderr
        return tuple(map(int, re.search(r"(\d+) MiB planned, .* (\d+) of 6 layers", said).groups()))

    roomy, recomputed = plan()
    assert recomputed == 0
    tight, recomputed = plan(out="tight", max_memory=(roomy - 5) / 1024)
    assert tight <= roomy - 5 and recomputed > 0
    kit.assert_same_run("tight", "out")
    said = kit.train(out="none", max_memory=8 / 1024, status=1, **options).stderr
    assert re.search(r"need \d+ MiB, and a sample of \d+ tokens .* this rank has 8 MiB", said)


def under_ulimit(flag, mib, *command, status=0):
    if is_sanitized():
        pytest.skip("a sanitizer takes terabytes of addresses")
    limited = ["sh", "-c", f'ulimit {flag} {mib << 10} && exec "$@"', "sh"]
    env = {**os.environ, "OMP_WAIT_POLICY": "passive"}
    return run(*limited, *command, status=status, env=env).stderr


def least_ulimit(flag, *command):
    said = under_ulimit(flag, 190, *command, status=1)
    return int(re.search(rf"ulimit {flag} allows 190 MiB, .* at least (\d+) MiB", said)[1])


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(("flag", "threads"), [("-v", 1), ("-v", 3), ("-d", 3)])
def test_a_run_is_refused_at_once_under_a_ulimit_or_else_ends_well(flag, threads, dtype):
    """Samples of many lengths make oneDNN compile more and more, long after the start."""
    kit.write_model(Path("model"), hidden_size=128, intermediate_size=1024, num_hidden_layers=3)
    kit.write_samples(Path("data.jsonl"), 40, longest=600)
    command = kit.command(batch=2, threads=threads, save_every=4, dtype=dtype)
    least = least_ulimit(flag, *command)
    assert not Path("out/metrics.jsonl").exists()
    assert "2 of 3 layers recomputed" in under_ulimit(flag, least + 1, *command)
    assert kit.column("step")[-1] == 20


@pytest.mark.parametrize(("flag", "dtype"), [("-v", np.float32), ("-d", np.float16)])
def test_a_ulimit_counts_weights_once(flag, dtype):
    """Under -v they count as a mapped file, and under -d only when they are converted."""
    needs = []
    for words in (101, 101 + (1 << 19)):
        kit.write_model(Path("model"), stored=dtype, vocab_size=words)
        needs.append(least_ulimit(flag, *kit.command(epochs=9)))
    assert needs[1] - needs[0] == pytest.approx(64, abs=8)


def test_a_ulimit_counts_the_stacks_that_openmp_is_asked_for():
    command = kit.command(threads=5)
    small, large = (
        least_ulimit("-v", "env", f"OMP_STACKSIZE={size}", *command) for size in (4096, "1g")
    )
    assert large - small == pytest.approx(4 * 1020, abs=2)


def test_a_ulimit_is_named_wherever_it_is_met():
    kit.write_samples(Path("data.jsonl"), 1500, longest=1000)
    least_ulimit("-v", *kit.command(threads=64))
    least_ulimit("-v", *kit.command("generate", model="model", prompt="a"))
    least_ulimit("-v", *kit.command("bench", shape="smollm2-135m", layers=1))
    os.truncate("model/model.safetensors", 1 << 30)
    said = under_ulimit("-v", 300, *kit.command(), status=1)
    assert "cannot map it: Cannot allocate memory (ulimit -v allows 300 MiB)" in said


def test_a_terminal_gets_a_bar_that_fits_it():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 70))
    subprocess.run(kit.command(), stdout=theirs, check=True)
    states = re.findall("[^\r\n]+", os.read(ours, 4096).decode())
    os.close(ours)
    os.close(theirs)
    assert len(states) == 5 and max(map(len, states)) < 70
    assert re.match(r"\[#+\] 5/5  loss [\d.]+  \d+ tokens/s  0m00s left", states[-1])


def test_the_bar_also_shows_through_ddlaunch_and_a_pipe_gets_lines():
    env = {**os.environ, "DDLAUNCH_TERMINAL": "100"}
    assert run(*kit.command(), env=env, text=False).stdout.count(b"\r[") == 5
    lines = kit.train(out="piped").stdout.splitlines()
    assert [line.split()[1] for line in lines] == [f"{step}/5" for step in range(1, 6)]


def test_tensorboard_reads_each_step_once_after_a_resume():
    options = {"steps": 150, "eval_data": "held.jsonl", "save_every": 10}
    with kit.ranks(kit.command(**options)) as (rank,):
        rank.pass_step(25)
        rank.kill()
        rank.finish(-signal.SIGKILL)
    kit.train(**options)
    events = EventAccumulator("out/tensorboard", purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 151))
    for tag, name in {"loss": "loss", "grad_norm": "grad_norm", "learning_rate": "lr"}.items():
        values = [event.value for event in events.Scalars(f"train/{tag}")]
        assert values == pytest.approx(kit.column(name))
    first, last = events.Scalars("eval/loss")
    assert (first.step, last.step) == (0, 150)
    assert last.value == pytest.approx(kit.metrics()[-1]["eval_loss"])

    (written,) = Path("out/tensorboard").iterdir()
    shutil.copy(written, f"{written}.of-another-node")
    assert len(EventAccumulator("out/tensorboard").Reload().Scalars("train/loss")) == 150


@pytest.mark.parametrize(("instructions", "threads"), [("ALL", 1), ("ALL", 5), ("AVX2", 2)])
def test_selfcheck_passes(instructions, threads):
    env = {**os.environ, "ONEDNN_MAX_CPU_ISA": instructions}
    said = run(*kit.command("selfcheck", threads=threads), env=env).stdout
    assert said.endswith("all checks passed\n")


def test_bench_trains_and_sums_over_ranks():
    timing = [*kit.command("bench", seq_len=8, steps=1, threads=1), "--json"]
    with kit.ranks(timing, timing) as started:
        first, second = (json.loads(rank.stdout.read()) for rank in started)
    assert (first["host"], second["host"], second["ranks"]) == ("node0", "node1", 2)
    assert first["grad_norm"] == second["grad_norm"] > 0
    assert first["tokens_per_second"] > 0 and first["sum_seconds"] > 0


def prefix():
    return Path(shutil.which("ddtrain")).parent.parent


def test_a_moved_install_uses_its_own_library_and_backend():
    for folder in ("bin", "lib"):
        shutil.copytree(prefix() / folder, Path("moved", folder), symlinks=True)
    moved = ["moved/bin/ddtrain", *kit.command()[1:]]
    run(*moved)
    Path("moved/lib/ddlaunch/ddlora-cpu.so").unlink()
    assert "moved/bin/../lib/ddlaunch/ddlora-cpu.so is missing" in run(*moved, status=1).stderr


def test_the_library_exports_just_what_its_header_declares():
    symbols = run("nm", "-D", "--defined-only", "-j", prefix() / "lib/libddlora.so").stdout.split()
    declared = re.findall(r"\b(ddlora_\w+)\(", (prefix() / "include/ddlora.h").read_text())
    assert set(symbols) == {name for name in declared if not name.endswith("_fn")}


def test_the_example_program_builds_through_pkg_config_and_trains():
    page = Path(os.environ["DD_SOURCE"], "docs/library.md").read_text()
    shutil.copy(prefix() / "share/doc/ddlaunch/examples/tune.c", ".")
    env = {**os.environ, "PKG_CONFIG_PATH": str(prefix() / "lib/pkgconfig")}
    compile_it = re.search("^cc .*", page, re.MULTILINE)[0]
    run("sh", "-c", f"{compile_it} -std=c99 -Wall -Wextra -Werror", env=env)
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    lines = run("./tune", "model", "data.jsonl", "out", env=env).stdout.splitlines()
    assert lines[-1] == f"step {len(lines)}: loss {kit.column('loss')[-1]:.4f}"
