"""A small PyTorch job with nothing of ddlaunch's in it. It resumes, so restarts lose little.

ddlaunch -H hosts --max-restarts 1 train.py --crash-at 25
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--crash-at", type=int, help="the last rank fails at this step, once")
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
args = parser.parse_args()

has_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
dist.init_process_group("nccl" if has_gpu else "gloo", device_id=device if has_gpu else None)
rank, ranks = dist.get_rank(), dist.get_world_size()
may_crash = rank == ranks - 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

# Only rank 0 reads and writes the checkpoint, so the hosts need not share a disk.
model, done = torch.nn.Linear(8, 1), [0]
if rank == 0 and args.checkpoint.exists():
    done[0], weights = torch.load(args.checkpoint, map_location="cpu")
    model.load_state_dict(weights)
    print(f"resuming after step {done[0]}")
dist.broadcast_object_list(done, device=device)
parallel = torch.nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.SGD(parallel.parameters(), lr=0.05)

for step in range(done[0] + 1, args.steps + 1):
    if may_crash and step == args.crash_at:
        raise ValueError("a bad batch")
    torch.manual_seed(step * ranks + rank)
    inputs = torch.randn(32, 8, device=device)
    loss = (parallel(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
        torch.save((step, model.state_dict()), f"{args.checkpoint}.new")
        os.replace(f"{args.checkpoint}.new", args.checkpoint)

dist.barrier()
dist.destroy_process_group()
