"""Wan: ddtrain beside diffusers + PEFT in several settings, on random weights of the real width.

    python tests/bench/wan_cpu.py [--layers 4] [--video 17x320x320] [--threads N]
    python tests/bench/wan_cpu.py --device cuda [--shape wan-i2v-14b]

On a GPU it takes the whole model and 81x480x832. Both sides train rank 32 on both attentions in
bf16. Times are medians of whole optimizer steps after a warm-up. The rate counts the products that
one pass needs, without recomputation. The limit is one large product in PyTorch: oneDNN on a CPU.
There the peer runs in its fastest setting alone, unless --settings names others.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

from llamas import KEPT_HEAP
from timing import report

SHAPES = {
    "wan-1.3b": {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    "wan-i2v-14b": {
        **{"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40},
        **{"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
    },
}
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj"]
RANK, TEXT_ROWS, IMAGE_ROWS = 32, 512, 257
USUAL = "checkpointed"  # as video trainers run, with PEFT's f32 adapter
SETTINGS = {
    "cpu": [USUAL, "f32 adapter", "bf16 adapter", "bf16 adapter, compiled"],
    "cuda": [
        USUAL,
        "checkpointed, bf16 adapter, cuDNN",
        "checkpointed, bf16 adapter, cuDNN, compiled",
        "bf16 adapter, cuDNN, compiled",
    ],
}


def config_of(args):
    return {**SHAPES[args.shape], "num_layers": args.layers}


def latent_size(args):
    frames, height, width = map(int, args.video.split("x"))
    return frames // 4 + 1, height // 8, width // 8


def tokens_of(args):
    frames, height, width = latent_size(args)
    return frames * height * width // 4


def needed_flop(args):
    """Of the blocks. Attention is two products forward and five backward."""
    config, tokens = config_of(args), tokens_of(args)
    dim, context = 128 * config["num_attention_heads"], TEXT_ROWS
    context += IMAGE_ROWS if "image_dim" in config else 0
    linears = 2 * tokens * dim * (6 * dim + 2 * config["ffn_dim"]) + 2 * context * dim * dim
    adapters = 6 * RANK * dim * (6 * tokens + 2 * context)
    attention = 7 * tokens * (tokens + context) * dim
    first_input = 3 * tokens * dim * dim  # whose gradient nobody needs
    return 2 * (args.layers * (linears + adapters + attention) - first_input)


def make_model(args, setting):
    import torch
    from diffusers import WanTransformer3DModel
    from peft import LoraConfig

    with torch.device(args.device):
        torch.set_default_dtype(torch.bfloat16)
        model = WanTransformer3DModel(**config_of(args)).requires_grad_(False)
        torch.set_default_dtype(torch.float32)
    model.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=TARGETS))
    for name, weight in model.named_parameters():
        in_f32 = any(part in name for part in model._keep_in_fp32_modules)
        if in_f32 or ("lora_" in name and "bf16 adapter" not in setting):
            weight.data = weight.data.float()
    if "checkpointed" in setting:
        model.enable_gradient_checkpointing()
    if "cuDNN" in setting:
        model.set_attention_backend("_native_cudnn")
    if "compiled" in setting:
        model.compile_repeated_blocks()
    return model.train()


def median_seconds(args, step):
    import torch

    times = []
    for _ in range(args.steps + 1):
        start = time.perf_counter()
        step()
        if args.device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def time_diffusers(args, setting):
    import torch

    def random(*shape):
        return torch.randn(1, *shape, device=args.device, dtype=torch.bfloat16)

    model = make_model(args, setting)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=5e-5, weight_decay=0, fused=True)
    clean, text = random(16, *latent_size(args)), random(TEXT_ROWS, 4096)
    condition = random(model.config.in_channels - 16, *latent_size(args))
    image = random(IMAGE_ROWS, model.config.image_dim) if model.config.image_dim else None
    result = {}

    def step():
        for _ in range(args.batch):
            noise, level = torch.randn_like(clean), torch.rand(1, device=args.device)
            noisy = torch.cat([torch.lerp(clean, noise, level.bfloat16()), condition], 1)
            predicted = model(noisy, 1000 * level, text, image).sample
            loss = (predicted.float() - (noise - clean).float()).square().mean()
            (loss / args.batch).backward()
        result["grad_norm"] = torch.nn.utils.clip_grad_norm_(weights, 1).item()
        optimizer.step()
        optimizer.zero_grad()

    result["step_seconds"] = median_seconds(args, step)
    if args.device == "cuda":
        result["device_bytes"] = torch.cuda.max_memory_allocated()
    return result


def time_product(args):
    import torch

    side = 8192 if args.device == "cuda" else 4096
    a, b = torch.randn(2, side, side, device=args.device, dtype=torch.bfloat16)
    out = torch.empty_like(a)
    seconds = median_seconds(args, lambda: [torch.mm(a, b.T, out=out) for _ in range(4)])
    return {"flop_per_second": 4 * 2 * side**3 / seconds}


def measure(command, **env):
    """The command's JSON and peak memory, or its last words. Each runs in a process of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    child = subprocess.Popen(command, env={**os.environ, **env}, **pipes)
    lines = child.stdout.read().splitlines() or ["killed"]
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        return {"failed": lines[-1][:200]}
    result = json.loads(next(line for line in reversed(lines) if line.startswith('{"')))
    return {**result, "host_bytes": usage.ru_maxrss * 1024}


def child(task):
    return measure(
        [sys.executable, __file__, *sys.argv[1:], "--task", task], GLIBC_TUNABLES=KEPT_HEAP
    )


def summarise(args, name, result):
    """Returns the seconds for a clip."""
    if "failed" in result:
        print(f"  {name:56} failed: {result['failed']}", flush=True)
        return float("inf")
    seconds = result["step_seconds"] / args.batch
    used = result.get("device_bytes" if args.device == "cuda" else "host_bytes")
    used = used or result["planned_bytes"]
    rate = f"{needed_flop(args) / seconds / 1e12:7.3f} TFLOP/s"
    norm = f"grad_norm {result['grad_norm']:.3g}"
    print(f"  {name:56} {seconds:6.2f} s a clip {rate} {used >> 20:6} MiB  {norm}", flush=True)
    return seconds


def compare(args):
    print(
        f"{args.shape}, {args.layers} blocks, {args.video}: {tokens_of(args)} tokens, {args.device}"
    )
    names = ["shape", "layers", "video", "batch", "steps", "threads", "device"]
    flags = [f"--{name}={getattr(args, name)}" for name in names]
    ours = summarise(args, "ddtrain", measure(["ddtrain", "bench", "--json", *flags]))
    theirs = {each: summarise(args, f"diffusers, {each}", child(each)) for each in args.settings}
    if USUAL in theirs:
        print(f"  {theirs[USUAL] / ours:.2f}x diffusers' usual setting")
    what = f"Training {args.shape}, {args.layers} blocks, a clip of {tokens_of(args):,} tokens"
    report(f"{what}, {args.device}", ours, "diffusers + PEFT", min(theirs.values()), "s")
    limit = child("product")["flop_per_second"]
    print(f"  {needed_flop(args) / ours / limit:.0%} of the limit, {limit / 1e12:.3f} TFLOP/s")
    return 1 if ours == float("inf") else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SETTINGS, default="cpu")
    parser.add_argument("--shape", choices=SHAPES, default="wan-1.3b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--video", metavar="FxHxW")
    parser.add_argument("--batch", type=int, help="clips in a step (CPU: 1; GPU: 2)")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--settings", nargs="+", choices=sorted({*sum(SETTINGS.values(), [])}))
    parser.add_argument("--task", help=argparse.SUPPRESS)
    args = parser.parse_args()
    on_cpu = args.device == "cpu"
    args.layers = args.layers or (4 if on_cpu else SHAPES[args.shape]["num_layers"])
    args.video = args.video or ("17x320x320" if on_cpu else "81x480x832")
    args.batch = args.batch or (1 if on_cpu else 2)
    args.settings = args.settings or SETTINGS[args.device][-1 if on_cpu else 0 :]
    if not args.task:
        return compare(args)
    import torch

    torch.set_num_threads(args.threads)
    print(
        json.dumps(
            time_product(args) if args.task == "product" else time_diffusers(args, args.task)
        )
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
