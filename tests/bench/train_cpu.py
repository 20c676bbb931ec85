"""CPU training: ddtrain beside PEFT, on the same model, samples, threads and precision.

    python tests/bench/train_cpu.py [--shapes llama-3.2-1b] [--threads N] [--settings all]

PEFT runs in the setting that proved its fastest; `--settings all` tries the others too. After a
warm-up the two take turns of a quarter of a second, so that both meet the same clock and the same
neighbours. Times are of whole optimizer steps. Memory is the process's peak resident size, mapped
weights included. llamas.py says where the samples come from.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import llamas
from timing import report

PACK_TOKENS = 1024
WARM_STEPS, TURN_SECONDS = 2, 0.25
DOCUMENT_TOKENS = {
    "smollm2-135m": [1024, 2048],
    "smollm2-360m": [1024, 2048],
    "llama-3.2-1b": [1024],
}
# In one step. 32 is ddtrain's default batch, which would take the largest model ten minutes.
SHORT_SAMPLES = {"smollm2-135m": 32, "smollm2-360m": 32, "llama-3.2-1b": 8}
# "tuned" is an adapter in the model's type, logits for labelled tokens alone, and KEPT_HEAP.
SETTINGS = ["defaults", "tuned", "tuned, packed", "tuned, compiled", "tuned, compiled, packed"]


def micro_batches(rows, setting):
    import torch

    groups = []
    for row in rows:
        size = sum(len(each["labels"]) for each in [row, *groups[-1]]) if groups else 0
        if "packed" in setting and 0 < size <= PACK_TOKENS:
            groups[-1].append(row)
        else:
            groups.append([row])
    for group in groups:
        batch = {key: [x for row in group for x in row[key]] for key in ("input_ids", "labels")}
        if len(group) > 1:
            batch["position_ids"] = [at for row in group for at in range(len(row["labels"]))]
        batch = {key: torch.tensor([values]) for key, values in batch.items()}
        if "tuned" in setting:
            following = batch["labels"][:, 1:]
            kept = (following[0] != -100).nonzero()[:, 0]
            batch |= {"logits_to_keep": kept, "shift_labels": following[:, kept]}
        yield batch


def load_peft(args, work, setting, lengths_vary):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(args.threads)
    dtype = torch.bfloat16 if args.dtype == "bf16" else torch.float32
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(work / "model", dtype=dtype),
        LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        autocast_adapter_dtype="tuned" not in setting,
    ).train()
    if "compiled" in setting:
        base = model.get_base_model()
        base.loss_function = torch.compile(base.loss_function, dynamic=lengths_vary)
        for layer in base.model.layers:
            layer.compile(dynamic=lengths_vary)
    return model


def train_with_peft(args, work, data, setting):
    import torch

    rows = llamas.read_lines(work / data)
    model = load_peft(args, work, setting, lengths_vary=len(rows) > 1)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=2e-4, weight_decay=0, fused=True)
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    batches = list(micro_batches(rows, setting))
    while True:
        loss = 0
        for batch in batches:
            part = model(**batch, use_cache=False, num_items_in_batch=targets).loss
            part.backward()
            loss += part.item()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1).item()
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"loss": loss, "grad_norm": norm}), flush=True)


class Side:
    """A trainer that adds a line to `log` at each step, and runs only in its turns."""

    def __init__(self, command, log, output, **env):
        self.log, self.errors = log, output.with_suffix(".errors")
        with open(output, "w") as out, open(self.errors, "w") as err:
            self.child = subprocess.Popen(command, stdout=out, stderr=err, env=os.environ | env)
        self.seconds = 0
        self.reached = {}  # its own running time at the end of some steps

    def take_turn(self):
        start = time.time()
        self.child.send_signal(signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        self.child.send_signal(signal.SIGSTOP)
        if self.child.poll() is not None:
            sys.exit(self.errors.read_text())
        end = time.time()
        self.seconds += end - start
        steps = self.log.read_text().count("\n") if self.log.exists() else 0
        if steps >= WARM_STEPS:
            self.reached.setdefault(steps, self.seconds - (end - self.log.stat().st_mtime))

    def timed_steps(self):
        return max(self.reached) - min(self.reached)

    def summarise(self, name, tokens):
        """Ends it. ddtrain saves a checkpoint first, which so counts in its memory."""
        self.child.terminate()
        self.child.send_signal(signal.SIGCONT)
        mib = os.wait4(self.child.pid, 0)[2].ru_maxrss / 1024
        seconds = max(self.reached.values()) - min(self.reached.values())
        rate, first = tokens * self.timed_steps() / seconds, llamas.read_lines(self.log)[0]
        start = f"first loss {first['loss']:.3f}, grad_norm {first['grad_norm']:.3f}"
        print(f"  {name:30} {rate:7.1f} tokens/s {mib:7.0f} MiB   {start}", flush=True)
        return rate, mib


def race(args, work, data, rows, setting):
    """Our rate and memory, and PEFT's."""
    shared = [f"--{name}={getattr(args, name)}" for name in ("threads", "dtype")]
    out = Path(tempfile.mkdtemp(dir=work))
    flags = {"model": work / "model", "data": work / data, "out": out / "run", "steps": 100_000}
    flags |= {"batch": len(rows), "device": "cpu"}
    ours = ["ddtrain", *shared, *(f"--{name}={value}" for name, value in flags.items())]
    peer = [sys.executable, __file__, *shared, "--task", work, data, setting]
    heap = llamas.KEPT_HEAP if "tuned" in setting else ""
    starts = {
        f"PEFT, {setting}": lambda: Side(peer, out / "peer", out / "peer", GLIBC_TUNABLES=heap),
        "ddtrain": lambda: Side(ours, out / "run/metrics.jsonl", out / "ours"),
    }
    sides = {}
    with contextlib.ExitStack() as stack:
        for name, start in starts.items():
            sides[name] = side = start()
            stack.callback(side.child.kill)
            while not side.reached:
                side.take_turn()
        while min(side.timed_steps() for side in sides.values()) < args.steps:
            for side in sides.values():
                side.take_turn()
        tokens = sum(len(row["labels"]) for row in rows)
        return [side.summarise(name, tokens) for name, side in reversed(sides.items())]


def compare(args, shape, work, data):
    rows = llamas.read_lines(work / data)
    tokens = len(rows[0]["labels"])
    settings = SETTINGS if args.settings == ["all"] else args.settings or ["tuned, compiled"]
    settings = [each for each in settings if len(rows) > 1 or "packed" not in each]
    races = [race(args, work, data, rows, setting) for setting in settings]
    ours, (rate, mib) = min(races, key=lambda pair: pair[0][0] / pair[1][0])
    short = f"{len(rows)} {llamas.SAMPLES_NAME}"
    samples = short if data == "short" else f"a document of {tokens:,} tokens"
    what = f"{shape} on {samples}, {args.dtype}, {args.threads} thread(s)"
    target = 2 if args.dtype == "bf16" else 1
    report(f"Training {what}", ours[0], "PEFT", rate, "tokens/s", target)
    report(f"Memory for {what}", ours[1], "PEFT", mib, "MiB", target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=llamas.SHAPES, default=llamas.SHAPES)
    parser.add_argument("--dtype", choices=["bf16", "f32"], default="bf16")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--steps", type=int, default=2, help="at least, after the warm-up")
    parser.add_argument("--seq-len", type=int, nargs="+", help="of the long documents")
    parser.add_argument("--samples", type=int, help="short ones in a step")
    parser.add_argument(
        "--workloads", nargs="+", choices=["long", "short"], default=["long", "short"]
    )
    parser.add_argument("--settings", nargs="+", choices=[*SETTINGS, "all"])
    parser.add_argument("--task", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.task:
        return train_with_peft(args, Path(args.task[0]), *args.task[1:])
    for shape in args.shapes:
        for number, tokens in enumerate(args.seq_len or DOCUMENT_TOKENS[shape]):
            with tempfile.TemporaryDirectory(dir=os.environ["DD_WORK"]) as folder:
                llamas.prepare(shape, folder, tokens, args.samples or SHORT_SAMPLES[shape])
                for data in args.workloads:
                    if data == "long" or number == 0:
                        compare(args, shape, Path(folder), data)


if __name__ == "__main__":
    main()
