"""CPU training: ddtrain beside PEFT in several settings, on the same model, samples and threads.

    python tests/bench/train_cpu.py [--shape llama-3.2-1b] [--data FILE] [--threads N]

Short samples are synthetic, or the first rows of --data. Times are medians of whole optimizer steps
after a warm-up; memory is the process's peak resident size, mapped weights included.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MICRO_BATCH_TOKENS = 1024
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 128256,
}
SETTINGS = ["defaults", "bf16 adapter", "bf16 adapter, packed", "bf16 adapter, compiled"]


def make_model(args, folder):
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoModelForCausalLM

    wanted = ["*.json", "model.safetensors"]
    small = snapshot_download(os.environ["DD_MODEL"], allow_patterns=wanted, local_files_only=True)
    if args.shape == "smollm2-135m":
        folder.symlink_to(small)
        return
    config = AutoConfig.from_pretrained(small, **LLAMA_1B)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for path in Path(small).glob("tokenizer*.json"):
        shutil.copy(path, folder)


def short_samples(args, model):
    from transformers import AutoTokenizer

    if not args.data:
        for _ in range(args.samples):
            yield [random.choices(range(3, 40000), k=random.randint(40, 180)) for _ in range(2)]
        return
    tokenizer = AutoTokenizer.from_pretrained(model)
    with open(args.data) as lines:
        for row in map(json.loads, itertools.islice(lines, args.samples)):
            turns = [{"role": "user", "content": row[args.prompt_field]}]
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            yield prompt, tokenizer.encode(row[args.response_field] + tokenizer.eos_token)


def prepare(args, work):
    make_model(args, work / "model")
    random.seed(0)
    document = [[], random.choices(range(3, 40000), k=args.seq_len)]
    for name, samples in {"long": [document], "short": short_samples(args, work / "model")}.items():
        rows = [{"input_ids": a + b, "labels": [-100] * len(a) + b} for a, b in samples]
        (work / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def micro_batches(rows, packed):
    import torch

    groups = []
    for row in rows:
        size = sum(len(each["labels"]) for each in [row, *groups[-1]]) if groups else 0
        if packed and 0 < size <= MICRO_BATCH_TOKENS:
            groups[-1].append(row)
        else:
            groups.append([row])
    for group in groups:
        batch = {key: [x for row in group for x in row[key]] for key in ("input_ids", "labels")}
        if packed:
            batch["position_ids"] = [at for row in group for at in range(len(row["labels"]))]
        yield {key: torch.tensor([values]) for key, values in batch.items()}


def train_with_peft(args, work, data, setting):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(args.threads)
    dtype = torch.bfloat16 if args.dtype == "bf16" else torch.float32
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(work / "model", dtype=dtype),
        LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        autocast_adapter_dtype="bf16 adapter" not in setting,
    ).train()
    if "compiled" in setting:
        for layer in model.get_base_model().model.layers:
            layer.compile(dynamic=data == "short")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=2e-4, weight_decay=0, fused=True)
    rows = read_lines(work / data)
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    batches = list(micro_batches(rows, "packed" in setting))
    for _ in range(args.steps + 1):
        start, loss = time.perf_counter(), 0
        for batch in batches:
            part = model(**batch, use_cache=False, num_items_in_batch=targets).loss
            part.backward()
            loss += part.item()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1).item()
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"seconds": time.perf_counter() - start, "loss": loss, "grad_norm": norm}))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def peak_mib(command, work):
    with open(work / "stdout", "w") as out, open(work / "stderr", "w") as err:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=out, stderr=err).pid, 0)
    if status:
        sys.exit((work / "stderr").read_text())
    return usage.ru_maxrss / 1024


def child(work, *task):
    """Everything that imports torch runs apart, since a child inherits its parent's peak memory."""
    return [sys.executable, __file__, *sys.argv[1:], "--task", work, *task]


def report(name, tokens, steps, mib):
    rate = tokens / statistics.median(step["seconds"] for step in steps[1:])
    first = f"first loss {steps[0]['loss']:.3f}, grad_norm {steps[0]['grad_norm']:.3f}"
    print(f"  {name:30} {rate:7.1f} tokens/s {mib:7.0f} MiB   {first}", flush=True)
    return rate, mib


def compare(args, work, data):
    rows = read_lines(work / data)
    tokens = sum(len(row["labels"]) for row in rows)
    print(f"{args.shape}, {args.dtype}, threads {args.threads}, {data} samples: {tokens} tokens")
    out = work / f"out-{data}"
    flags = {"model": work / "model", "data": work / data, "out": out, "steps": args.steps + 1}
    flags |= {"batch": len(rows), "threads": args.threads, "dtype": args.dtype, "device": "cpu"}
    mib = peak_mib(["ddtrain", *(f"--{name}={value}" for name, value in flags.items())], work)
    ours = report("ddtrain", tokens, read_lines(out / "metrics.jsonl"), mib)
    theirs = []
    for setting in args.settings:
        if len(rows) > 1 or "packed" not in setting:
            mib = peak_mib(child(work, data, setting), work)
            theirs.append(report(f"PEFT, {setting}", tokens, read_lines(work / "stdout"), mib))
    rate, mib = max(theirs)
    print(f"  {ours[0] / rate:.2f}x PEFT's fastest, in {ours[1] / mib:.0%} of its memory")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=["smollm2-135m", "llama-3.2-1b"], default="smollm2-135m")
    parser.add_argument("--dtype", choices=["bf16", "f32"], default="bf16")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--seq-len", type=int, default=2048, help="of the long document")
    parser.add_argument("--samples", type=int, default=8, help="short ones in a step")
    parser.add_argument("--data", help="JSON Lines")
    parser.add_argument("--prompt-field", default="question")
    parser.add_argument("--response-field", default="answer")
    parser.add_argument(
        "--workloads", nargs="+", choices=["long", "short"], default=["long", "short"]
    )
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--task", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.task:
        work, *task = args.task
        return train_with_peft(args, Path(work), *task) if task else prepare(args, Path(work))
    with tempfile.TemporaryDirectory(dir=os.environ["DD_WORK"]) as folder:
        peak_mib(child(folder), Path(folder))
        for data in args.workloads:
            compare(args, Path(folder), data)


if __name__ == "__main__":
    main()
