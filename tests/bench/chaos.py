"""ddtrain on three hosts with disks of their own, under random faults. Every run must end with the
undisturbed run's adapter, no process left and no unreadable checkpoint. Needs root.

source scripts/env.sh; PYTHONPATH=tests python tests/bench/chaos.py [--faults 200] [--seed 1]
"""

import argparse
import collections
import contextlib
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Cluster, run, wait_until
from launching import Job
from numerics import kit

NODE_TIMEOUT = 1
STEPS = 1500
FAULTS_A_RUN = 10


def processes(cluster, node, *names):
    pids = run("ip", "netns", "pids", f"{cluster.prefix}-{node}").stdout.split()
    found = []
    for pid in map(int, pids):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().startswith(names):
                found.append(pid)
    return found


def kill(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def lose_node(cluster, node):
    """Like a power cut: it goes silent first, so nobody sees its processes die."""
    cluster.cut(node)
    kill(processes(cluster, node, "ddtrain", "ddagent", "ddguard"))
    time.sleep(NODE_TIMEOUT + 3)
    cluster.heal(node)


def cut_link(cluster, node, seconds):
    cluster.cut(node)
    time.sleep(seconds)
    cluster.heal(node)


def kill_in_mid_save(cluster, node, out):
    """The kill comes once a checkpoint's unfinished file is there."""
    folder = cluster.home(node) / out / "checkpoints"
    ranks = processes(cluster, node, "ddtrain")
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline and all(
        name.endswith(".ckpt") for name in os.listdir(folder)
    ):
        pass
    kill(ranks)


def inject(cluster, chooser, out):
    node = chooser.choice(cluster.nodes)
    faults = {
        "rank": lambda: kill(processes(cluster, node, "ddtrain")),
        "agent": lambda: kill(processes(cluster, node, "ddagent")),
        "node": lambda: lose_node(cluster, chooser.choice(cluster.nodes[1:])),
        "first node": lambda: lose_node(cluster, cluster.nodes[0]),
        "link": lambda: cut_link(cluster, node, chooser.uniform(0.2, NODE_TIMEOUT + 4)),
        "mid-save": lambda: kill_in_mid_save(cluster, node, out),
    }
    kind = chooser.choice(sorted(faults))
    faults[kind]()
    return kind


def start(cluster, out, steps):
    folder = cluster.workdir
    train = kit.command(
        model=folder / "model",
        data=folder / "data.jsonl",
        out=out,
        steps=steps,
        save_every=20,
        lr=3e-4,
    )
    flags = (
        f"-w node[1-3] --workdir ~ --nnodes 2:3 --max-restarts 1000 --node-timeout {NODE_TIMEOUT}"
    )
    return Job(folder, *flags.split(), *train, on=cluster)


def disturbed_run(cluster, chooser, out, counts):
    with start(cluster, out, STEPS) as job:
        for _ in range(FAULTS_A_RUN):
            steps = job.out.count("] step ")
            wait_until(
                lambda n=steps: job.out.count("] step ") > n + 20 or job.process.poll() is not None,
                "progress",
            )
            if job.process.poll() is not None or f"step {STEPS - 100}/" in job.out:
                break
            counts[inject(cluster, chooser, out)] += 1
        assert job.process.wait(600) == 0
        assert "damaged" not in job.err + job.out
        wait_until(
            lambda: not any(processes(cluster, node, "dd") for node in cluster.nodes), "no orphan"
        )
        finished = [cluster.home(node) / out for node in cluster.nodes]
        finished = [
            path
            for path in finished
            if (path / "adapter_config.json").exists() and len(kit.metrics(path)) == STEPS
        ]
        assert len(finished) >= 2
        return finished


def campaign(seed, wanted, counts):
    chooser = random.Random(seed)
    worst = 0
    with Cluster(3) as cluster:
        kit.write_model(cluster.workdir / "model")
        kit.write_samples(cluster.workdir / "data.jsonl", 500)
        with start(cluster, "calm", STEPS) as job:
            assert job.process.wait(600) == 0
        calm = cluster.home("node1") / "calm"
        while counts.total() < wanted:
            for out in disturbed_run(cluster, chooser, f"run{chooser.getrandbits(32)}", counts):
                kit.assert_same_run(out, calm)
                worst = max(worst, kit.adapter_distance(kit.adapter(out), kit.adapter(calm)))
            print(f"{counts.total()} faults", flush=True)
    return worst


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--clusters", type=int, default=4, help="side by side, since most is waiting"
    )
    wanted = parser.parse_args()
    tally = collections.Counter()
    with ThreadPoolExecutor(wanted.clusters) as pool:
        seeds = [wanted.seed * 100 + k for k in range(wanted.clusters)]
        distances = list(pool.map(lambda seed: campaign(seed, wanted.faults, tally), seeds))
    print(f"{dict(tally)}; the adapters differ from the calm one by {max(distances):.1e} at most")
