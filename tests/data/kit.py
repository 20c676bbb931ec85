"""The driver, and the models that the data tests and benchmarks share."""

import base64
import importlib.metadata
import json
import os
import subprocess
from pathlib import Path

from huggingface_hub import snapshot_download

SOURCE = Path(os.environ["DD_SOURCE"])
DRIVER = SOURCE / os.environ.get("DD_BUILD", "build") / "tests/data/driver"

LLAMA_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_SPECIALS = {
    0: "begin_of_text",
    1: "end_of_text",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
}


class Refused(Exception):
    pass


class Driver:
    def __init__(self, env=None):
        self.process = subprocess.Popen(
            [DRIVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0

    def __call__(self, command, **request):
        return self.send(json.dumps({"command": command, **request}, default=str))

    def send(self, line):
        print(line, file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        if "error" in answer:
            raise Refused(bytes.fromhex(answer["error"]).decode(errors="replace"))
        return answer


def package_file(package, path):
    return Path(importlib.metadata.distribution(package).locate_file(path))


def smol_folder():
    return Path(
        snapshot_download(
            os.environ["DD_MODEL"],
            allow_patterns=["tokenizer*.json", "*config.json"],
            local_files_only=True,
        )
    )


def byte_alphabet():
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)) - set(visible))
    return {byte: 0x100 + at for at, byte in enumerate(hidden)}


def llama_model():
    """Meta ships ranked byte strings; every way to join two of them into a third is a merge."""
    lines = package_file("llama_models", "llama_models/llama3/tokenizer.model").read_text()
    alphabet = byte_alphabet()
    vocab = {
        base64.b64decode(token).decode("latin-1").translate(alphabet): int(rank)
        for token, rank in map(str.split, lines.splitlines())
    }
    merges = sorted(
        (rank, vocab[word[:at]], vocab[word[at:]], [word[:at], word[at:]])
        for word, rank in vocab.items()
        for at in range(1, len(word))
        if word[:at] in vocab and word[at:] in vocab
    )
    return {
        "type": "BPE",
        "ignore_merges": True,
        "vocab": vocab,
        "merges": [merge[-1] for merge in merges],
    }


def added_token(number, content, **options):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": number, "content": content, **flags, "special": True, **options}


def write_llama_tokenizer(folder):
    bos = "<|begin_of_text|>"
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    split = {"pattern": {"Regex": LLAMA_PATTERN}, "behavior": "Isolated", "invert": False}
    parts = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    template = {
        "type": "TemplateProcessing",
        "single": parts,
        "pair": parts,
        "special_tokens": {bos: {"id": bos, "ids": [128000], "tokens": [bos]}},
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            added_token(128000 + k, f"<|{LLAMA_SPECIALS.get(k, f'reserved_special_token_{k}')}|>")
            for k in range(256)
        ],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Split", **split}, {**byte_level, "use_regex": False}],
        },
        "post_processor": {"type": "Sequence", "processors": [byte_level, template]},
        "decoder": byte_level,
        "model": llama_model(),
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"bos_token": bos, "eos_token": "<|end_of_text|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def samples_of(answer):
    """(tokens, targets) of each sample, in the file's order."""
    found = {}
    for batch in answer["batches"]:
        for at, sample in enumerate(batch["samples"]):
            part = slice(*batch["offsets"][at : at + 2])
            found[sample] = (batch["tokens"][part], batch["targets"][part])
    return [found[sample] for sample in sorted(found)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path
