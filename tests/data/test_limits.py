"""Input past a limit of docs/limits.md gets a clear refusal from a ddtrain with little memory."""

import json
import os
import struct
from pathlib import Path

import pytest

from harness import run
from numerics import kit

CAP_BYTES = 512 << 20
HUGE = 1 << 40


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASAN_OPTIONS", "intercept_tls_get_addr=0:exitcode=99")
    kit.write_model(Path("model"))
    kit.write_samples(Path("data.jsonl"), 3)


def capped(status=1, **options):
    """Sanitizers cannot run within a cap."""
    cap = [] if "DD_BUILD" in os.environ else ["prlimit", f"--as={CAP_BYTES}"]
    return run(*cap, *kit.command(**{"steps": 1, **options}), status=status).stderr


def write(path, start, size=None):
    """What follows the start is a hole, and takes no disk."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(start.encode() if isinstance(start, str) else start)
    if size:
        os.truncate(path, size)


def change(path, **fields):
    Path(path).write_text(json.dumps({**json.loads(Path(path).read_text()), **fields}))


def test_the_cap_leaves_room_for_a_run_with_a_large_row():
    write("data.jsonl", json.dumps({"text": "some words " * 1_000_000}))
    assert "cut to 1024 tokens" in capped(status=0)


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (lambda: '{"text": "' + "a " * (17 << 20) + '"}', "over the limit of 32 MiB"),
        (lambda: '{"text": "' + "a" * (30 << 20) + '"}', "over the limit of 4 MiB"),
        (lambda: '{"a": [' + "{}," * 10_000_000 + "1]}", "over the limit of 8000000 JSON values"),
        (lambda: '{"a": [' + '"",' * 7_900_000 + "1]}", "not enough memory to parse it"),
        (lambda: '{"a": ' + "[" * 3000 + "]" * 3000 + "}", "maximum parsing depth"),
    ],
    ids=["bytes", "word", "values", "memory", "depth"],
)
def test_rows(row, complaint):
    write("data.jsonl", '{"text": "fine"}\n' + row())
    said = capped()
    assert "data.jsonl:2: " in said and complaint in said


def test_a_row_without_end():
    write("data.jsonl", '{"text": "' + "a" * (2 << 20), HUGE)
    assert "data.jsonl:1: the row is over the limit of 32 MiB" in capped()


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("config.json", 256 << 20),
        ("tokenizer.json", 256 << 20),
        ("tokenizer_config.json", 256 << 20),
        ("chat_template.jinja", 1 << 20),
    ],
)
def test_a_models_files(name, limit):
    write(f"model/{name}", "{", HUGE)
    assert f"{name} is larger than the limit of {limit} bytes" in capped()


@pytest.mark.parametrize(
    ("key", "limit"),
    [("hidden_size", 65536), ("num_hidden_layers", 1024), ("vocab_size", 4194304)],
)
def test_a_models_sizes(key, limit):
    change("model/config.json", **{key: limit + 1})
    assert f"{key} must be a whole number from 1 to {limit}" in capped()
    change("model/config.json", **{key: limit}, head_dim=8)
    assert "model." in capped()  # the tensor that does not fit, before any memory is taken


def test_added_tokens():
    def add(texts):
        tokens = [{"id": 97 + at, "content": text} for at, text in enumerate(texts)]
        change("model/tokenizer.json", added_tokens=tokens)

    add(["a" * 1025])
    assert "over the limit of 1024 bytes" in capped()
    add(f"<|s_{number}|>" for number in range(100_000))
    write("data.jsonl", json.dumps({"text": "<|s_99999|><" * 1_000_000}))
    assert "gives the id 100096, but the model has 101 tokens" in capped()


def test_safetensors():
    write("model/model.safetensors", struct.pack("<Q", 100_000_001), 200_000_000)
    assert "its header is over the limit of 100000000 bytes" in capped()
    header = b'{"a":[' + b"[]," * 3_000_000 + b"1]}"
    write("model/model.safetensors", struct.pack("<Q", len(header)) + header)
    assert "over the limit of 8000000 JSON values" in capped()
    os.remove("model/model.safetensors")
    write("model/empty", struct.pack("<Q", 2) + b"{}")
    shards = {str(k): "./" * (k // 64) + "/" * (k % 64) + "empty" for k in range(5000)}
    write("model/model.safetensors.index.json", json.dumps({"weight_map": shards}))
    assert "over the limit of 4096 shards" in capped()


@pytest.mark.parametrize("fields", [{"r": 1025}, {"lora_alpha": 1e39}])
def test_adapters(fields):
    write("adapter/adapter_config.json", json.dumps({"r": 4, "lora_alpha": 4, **fields}))
    assert "to 1024, and lora_alpha above 0 and at most 1000000" in capped(init_adapter="adapter")


def test_a_checkpoint():
    write("out/checkpoints/step-00000001.ckpt", "DDLORACK", HUGE)
    assert "far larger than this run's" in capped()
    assert kit.checkpoints()[0].stat().st_size == HUGE


def test_a_video_models_sizes():
    tiny = {"num_attention_heads": 1, "ffn_dim": 1, "num_layers": 1025}
    write("wan/config.json", json.dumps({"_class_name": "WanTransformer3DModel", **tiny}))
    assert "num_layers must be a whole number from 1 to 1024" in capped(model="wan")


@pytest.mark.parametrize(
    ("flag", "limit"),
    [("steps", 10**8), ("batch", 2**20), ("seq_len", 2**20), ("rank", 1024), ("threads", 1024)],
)
def test_flags(flag, limit):
    assert f"to {limit}" in capped(status=2, **{flag: limit + 1})


def test_the_largest_batch_costs_little():
    capped(status=0, batch=2**20)
