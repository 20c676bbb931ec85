"""A DDP loop that knows nothing of ddlaunch. Sleeps stand in for a GPU's work.

The file `fault` holds a rank and what it should do. The optional argument is the most by which one
batch's time may differ from the usual, as a part of it.
"""

import ctypes
import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK = os.environ["RANK"]
SCATTER = float(sys.argv[1]) if len(sys.argv) > 1 else 0
STEP_SECONDS = 0.2


def fault():
    path = Path("fault")
    words = path.read_text().split() if path.exists() else []
    return words[1] if words[:1] == [RANK] else None


def misbehave():
    if fault() == "spin":
        sum(range(10**13))  # spins with the GIL
    if fault() == "hold":
        with open("lock") as lock:
            ctypes.PyDLL(None).flock(lock.fileno(), 2)  # waits with the GIL
    while fault() == "sleep":
        time.sleep(0.2)  # sleeps


print(f"rank {RANK} is process {os.getpid()}\n", end="")
misbehave()
dist.init_process_group("gloo")
layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
print(f"rank {RANK} trains\n", end="")
while fault() != "finish":
    misbehave()
    slowness = 1.25 if fault() == "slow" else 1
    time.sleep(STEP_SECONDS * slowness * random.uniform(1 - SCATTER, 1 + SCATTER))
    model(torch.ones(64)).sum().backward()
