"""The models and samples of the CPU benchmarks. Run as a program, it writes one model's.

Short samples are the first rows of DD_BENCH_SAMPLES, JSON Lines with a question and an answer as in
GSM8K. Without it they are random tokens of such lengths. Both go in the model's chat template.
"""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

SAMPLES = os.environ.get("DD_BENCH_SAMPLES")
SAMPLES_NAME = "real short samples" if SAMPLES else "generated short samples"
SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SIZES += ["num_key_value_heads", "vocab_size"]
# The first is the real model. The others have random weights, and its tokenizer.
SHAPES = {
    "smollm2-135m": None,
    "smollm2-360m": (960, 2560, 32, 15, 5, 49152),
    "llama-3.2-1b": (2048, 8192, 16, 32, 8, 128256),
}
# GLIBC_TUNABLES for a peer: huge pages, and nothing given back, so that a step has no page faults.
KEPT_HEAP = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"


def prepare(shape, work, document_tokens, samples):
    """Writes `model`, `long` and `short`. Apart: a child inherits its parent's peak memory."""
    command = [sys.executable, __file__, shape, work, str(document_tokens), str(samples)]
    subprocess.run(command, check=True, env={**os.environ, "TQDM_DISABLE": "1"})


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_model(shape, folder):
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoModelForCausalLM

    wanted = ["*.json", "model.safetensors"]
    small = snapshot_download(os.environ["DD_MODEL"], allow_patterns=wanted, local_files_only=True)
    if not SHAPES[shape]:
        folder.symlink_to(small)
        return
    config = AutoConfig.from_pretrained(small, **dict(zip(SIZES, SHAPES[shape], strict=True)))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    noise = torch.randn(1_000_003).mul(0.02).bfloat16()  # drawing every weight takes long
    for weight in model.parameters():
        for piece in weight.data.view(-1).split(len(noise)):
            piece[:] = noise[: len(piece)] if weight.dim() > 1 else 1
            noise = noise.roll(7919)
    model.save_pretrained(folder)
    for path in Path(small).glob("tokenizer*.json"):
        shutil.copy(path, folder)


def random_tokens(count):
    return random.choices(range(100, 20000), k=count)


def questions_and_answers(tokenizer, count):
    if SAMPLES:
        with open(SAMPLES) as lines:
            for row in map(json.loads, itertools.islice(lines, count)):
                yield row["question"], tokenizer.encode(row["answer"])
        return
    for _ in range(count):
        question = tokenizer.decode(random_tokens(random.randint(30, 80)))
        yield question, random_tokens(random.randint(50, 180))


def short_samples(model, count):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    for question, answer in questions_and_answers(tokenizer, count):
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        yield prompt, [*answer, tokenizer.eos_token_id]


def main(shape, folder, document_tokens, count):
    work = Path(folder)
    write_model(shape, work / "model")
    random.seed(0)
    document = [], random_tokens(int(document_tokens))
    short = short_samples(work / "model", int(count))
    for name, samples in {"long": [document], "short": short}.items():
        rows = [{"input_ids": a + b, "labels": [-100] * len(a) + b} for a, b in samples]
        (work / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
