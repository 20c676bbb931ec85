"""Two ranks, one held to half speed: how much of their summed throughput does ddtrain reach?

    PYTHONPATH=tests python tests/bench/train_shares.py

Each rank has a core, and a busy process takes half of the second one. It needs two quiet cores.
"""

import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

from timing import report

from numerics import kit

STEPS, SETTLING_STEPS = 7, 4


def rank_on(core, out, **options):
    usual = {"model": os.environ["DD_MODEL"], "dtype": None, "lr": None, "batch": 24}
    return ["taskset", "-c", str(core), *kit.command(out=out, **usual, **options)]


def rate(out, skipped):
    steps = kit.metrics(out)[skipped:]
    return sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)


def measure(cores):
    with kit.ranks(rank_on(cores[0], "fast", steps=4)) as (fast,):
        with kit.ranks(rank_on(cores[1], "slow", steps=2)) as (slow,):
            slow.finish()
        fast.finish()
    alone = [rate("fast", 1), rate("slow", 1)]
    print(f"alone: {alone[0]:.0f} and {alone[1]:.0f} tokens/s")
    if not 0.4 < alone[1] / alone[0] < 0.6:
        raise SystemExit("the slow rank is not at half speed: is something else running?")
    rates = {}
    for rule, steps, skipped in (("equal", 3, 1), ("speed", STEPS, SETTLING_STEPS)):
        kit.run_ranks(*(rank_on(core, rule, steps=steps, shares=rule) for core in cores))
        together = rates[rule] = rate(rule, skipped)
        print(f"--shares {rule}: {together:.0f} tokens/s, {together / sum(alone):.0%} of the sum")
    what = "Training on two ranks, one held to half speed"
    report(what, rates["speed"], "equal shares", rates["equal"], "tokens/s")


def main():
    cores = sorted(os.sched_getaffinity(0))[:2]
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        samples = [random.choices(range(3, 4000), k=random.randint(40, 160)) for _ in range(240)]
        Path("data.jsonl").write_text("".join(json.dumps({"input_ids": x}) + "\n" for x in samples))
        busy = ["taskset", "-c", str(cores[1]), "sh", "-c", "while :; do :; done"]
        with subprocess.Popen(busy) as hog:
            try:
                measure(cores)
            finally:
                hog.kill()


if __name__ == "__main__":
    main()
