"""Tiny models and data, and ddtrain's ranks under the tests' direct control."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from harness import DEADLINE, run

BUILD = Path(os.environ["DD_SOURCE"]) / os.environ.get("DD_BUILD", "build")
VOCABULARY = 101
TINY = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}


def weight_shapes(config):
    hidden, ffn = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    linears = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (ffn, hidden),
        "mlp.up_proj": (ffn, hidden),
        "mlp.down_proj": (hidden, ffn),
    }
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            yield f"model.layers.{layer}.{norm}.weight", (hidden,)
        for name, shape in linears.items():
            yield f"model.layers.{layer}.{name}.weight", shape
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                yield f"model.layers.{layer}.{name}.bias", shape[:1]


def write_tokenizer(folder):
    """One token for each printable ASCII character, and an end of text."""
    symbols = ["<end>", "Ġ", "Ċ", *map(chr, range(0x21, 0x7F))]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bytes_ = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<end>", "special": True, **flags}],
        "pre_tokenizer": {**bytes_, "use_regex": True},
        "decoder": bytes_,
        "model": {"type": "BPE", "vocab": {s: i for i, s in enumerate(symbols)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))


def write_model(folder, seed=0, stored=np.float32, shards=1, **changes):
    """A change to None leaves that key out. RandomState's numbers never change."""
    config = {key: value for key, value in {**TINY, **changes}.items() if value is not None}
    random = np.random.RandomState(seed)
    weights = {
        name: (random.uniform(-1, 1, shape) * (3 / shape[-1]) ** 0.5 + ("norm" in name))
        for name, shape in weight_shapes(config)
    }
    folder.mkdir(parents=True, exist_ok=True)
    files = [f"model-{k}.safetensors" for k in range(shards)] if shards > 1 else []
    places = {
        name: files[at % shards] if files else "model.safetensors"
        for at, name in enumerate(weights)
    }
    for file in set(places.values()):
        part = {name: weights[name].astype(stored) for name in weights if places[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    if files:
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def write_samples(path, count, seed=0, longest=40, start=()):
    """Counting sequences, which can be learned. The first third of each is a prompt,
    and `start` stands before it."""
    random = np.random.RandomState(seed)
    rows = []
    for _ in range(count):
        length, first = random.randint(4, longest + 1), random.randint(VOCABULARY)
        ids = [int(first + at) % VOCABULARY for at in range(length)]
        labels = [-100] * (len(start) + length // 3) + ids[length // 3 :]
        rows.append({"input_ids": [*start, *ids], "labels": labels})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def command(*words, **options):
    """In the working directory that the `work` fixture makes. An option of None is left out."""
    if not words:
        usual = {"model": "model", "data": "data.jsonl", "out": "out", "dtype": "f32", "batch": 5}
        options = {**usual, "lr": 0.003, "threads": 1, "shares": "equal", **options}
    flags = [
        f"--{name.replace('_', '-')}={value}"
        for name, value in {"device": "cpu", **options}.items()
        if value is not None
    ]
    return ["ddtrain", *words, *flags]


def train(status=0, env=None, **options):
    return run(*command(**options), status=status, env={**os.environ, **(env or {})})


def metrics(out="out"):
    return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def column(name, out="out"):
    return [line[name] for line in metrics(out)]


def adapter(out="out"):
    return load_file(Path(out, "adapter_model.safetensors"))


def adapter_distance(first, second):
    """The largest relative difference of a tensor."""
    assert first.keys() == second.keys()
    return max(np.linalg.norm(first[k] - second[k]) / np.linalg.norm(second[k]) for k in first)


def assert_same_run(out, expected, exactly=False):
    """Exactly, or to rounding."""
    assert column("step", out) == column("step", expected)
    assert column("tokens", out) == column("tokens", expected)
    for name in ("loss", "grad_norm", "lr"):
        np.testing.assert_allclose(
            column(name, out), column(name, expected), 0 if exactly else 1e-3
        )
    assert adapter_distance(adapter(out), adapter(expected)) <= (0 if exactly else 2e-3)


def checkpoints(out="out"):
    return sorted(Path(out, "checkpoints").glob("step-*.ckpt"))


def saved_steps(out="out"):
    return [int(path.stem.removeprefix("step-")) for path in checkpoints(out)]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Rank(subprocess.Popen):
    """Rank 0's stdout is a small pipe: unread, it holds the job some 60 steps further on."""

    def __init__(self, argv, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "pipesize": 4096}
        super().__init__(argv, bufsize=0, stdin=subprocess.DEVNULL, **pipes, **options)

    def pass_step(self, step):
        while not (line := self.stdout.readline()).startswith(b"step %d/" % step):
            assert line, self.stderr.read().decode()

    def finish(self, status=0):
        """Returns what it said on stderr."""
        said = self.communicate(timeout=DEADLINE)[1].decode()
        assert self.returncode == status, said
        return said


@contextmanager
def ranks(*commands):
    """Starts one rank for each command, as if on the hosts node0, node1 and so on."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([BUILD / "tests/drivers/store_serve"], text=True, **pipes) as store:
        env = {
            **os.environ,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": store.stdout.readline().strip(),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "GLOO_SOCKET_IFNAME": "lo",
            "WORLD_SIZE": str(len(commands)),
        }
        started = [
            Rank(argv, env={**env, "RANK": str(rank), "DDLAUNCH_HOST": f"node{rank}"})
            for rank, argv in enumerate(commands)
        ]
        try:
            yield started
        finally:
            for process in started:
                with process:
                    process.kill()


def run_ranks(*commands, status=0):
    with ranks(*commands) as started:
        return [process.finish(status) for process in started]
