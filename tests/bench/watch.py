"""Whether injected faults are pinned on the right rank and how soon, whether healthy jobs draw
warnings, and what watching costs.

source scripts/env.sh; PYTHONPATH=tests python tests/bench/watch.py [--long] [PART...]

--long takes 20 trials of each fault, and a healthy run of 30 minutes. Trials mostly sleep, so
several run side by side; each takes about 1 GB of memory.
"""

import argparse
import os
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import WORK, wait_until
from launching import children_of, parent_of, stopped
from watch_kit import DDP, H100, Job, line_of, with_gpus

RANKS = 3
COOL = f"{H100}, temperature.gpu=40"
HOT = f"{H100}, temperature.gpu=86, utilization.gpu=99"
IDLE = ["--no-python", "sh", "-c", 'echo "rank $RANK is process $$"; exec sleep 600']
PLACES = {"sleep": line_of("# sleeps"), "spin": line_of("# spins")}


def cpu_seconds(task):
    return int(Path(f"/proc/{task}/schedstat").read_text().split()[0]) / 1e9


def time_to_warning(job):
    start = time.monotonic()
    warning = job.expect(r"ddlaunch: warning: (.*)\n")[1]
    return warning, time.monotonic() - start


def rank_trial(folder, fault, seed, notice):
    chance = random.Random(seed)
    rank = chance.randrange(RANKS)
    with Job(folder, "--nproc-per-node", RANKS, "--hang-notice", notice, DDP) as job:
        job.wait_for("trains", RANKS)
        time.sleep(1 + chance.random())
        job.stop_rank(rank) if fault == "stop" else job.tell("fault", f"{rank} {fault}")
        warning, seconds = time_to_warning(job)
    is_placed = fault not in PLACES or f"faulty_ddp.py:{PLACES[fault]} " in warning
    return warning.startswith(f"rank {rank} on ") and is_placed, seconds, warning


def gpu_trial(folder, _fault, seed, _notice):
    chance = random.Random(seed)
    gpu = chance.randrange(8)
    with Job(folder, "--nproc-per-node", 8, *IDLE, env=with_gpus(folder, f"8 {COOL}")) as job:
        job.pid(0)
        time.sleep(1 + 5 * chance.random())
        job.tell(".fake-gpus", f"{gpu} {COOL}; 1 {HOT}; {7 - gpu} {COOL}")
        warning, seconds = time_to_warning(job)
    return warning.startswith(f"GPU {gpu} on "), seconds, warning


def faults(folder, options):
    for fault in options.faults:
        trial = gpu_trial if fault == "hot" else rank_trial
        with ThreadPoolExecutor(1 if fault == "spin" else options.side_by_side) as pool:
            trials = [
                pool.submit(trial, folder / f"{fault}{seed}", fault, seed, options.hang_notice)
                for seed in range(options.trials)
            ]
        results = [(False, 0, repr(t.exception())) if t.exception() else t.result() for t in trials]
        times = [seconds for is_right, seconds, _ in results if is_right] or [float("nan")]
        print(
            f"{fault:5}: {sum(result[0] for result in results)} of {len(results)} right, named "
            f"after {statistics.median(times):.1f} s (median), {max(times):.1f} s (worst)",
            flush=True,
        )
        for _, _, warning in [result for result in results if not result[0]] or results[:1]:
            print(f"       {warning}", flush=True)


def wandering_gpus(chance):
    """Under load: warm, at the power cap or not, and with clocks to match."""
    return ";".join(
        f"1 {H100}, temperature.gpu={chance.randint(55, 80)}"
        f", utilization.gpu={chance.randint(0, 100)}"
        f", clocks.sm={chance.randint(1400, 1980)}, clocks_throttle_reasons.active="
        + chance.choice(["0x0", "0x4"])
        for _ in range(RANKS)
    )


def healthy(folder, options):
    """One job with even batches, and one whose batches differ by up to 80%. Both start slowly."""
    chance = random.Random(0)
    jobs = []
    for scatter in 0, 0.8:
        home = folder / f"healthy{scatter}"
        env = with_gpus(home, wandering_gpus(chance))
        (home / "fault").write_text("1 sleep")
        jobs.append(Job(home, "--nproc-per-node", RANKS, DDP, scatter, env=env))
    with jobs[0], jobs[1]:
        start = time.monotonic()
        while time.monotonic() - start < 60 * options.minutes:
            time.sleep(5)
            for job in jobs:
                job.tell(".fake-gpus", wandering_gpus(chance))
                if time.monotonic() - start > 15:
                    job.tell("fault", "")
        calls = [job.status()["ranks"][0]["collectives"] for job in jobs]
        warnings = [warning for job in jobs for warning in job.warnings()]
    print(f"healthy: {len(warnings)} warnings in {options.minutes:g} min of two jobs", end=" ")
    print(f"({calls[0]} and {calls[1]} collectives)", *warnings, sep="\n", flush=True)


def cost(folder, options):
    """A step can lose no more than the time that the hook's thread and the agent run."""
    with Job(folder / "cost", "--nproc-per-node", RANKS, DDP) as job:
        job.wait_for("trains", RANKS)
        rank = job.pid(0)
        hook = sorted(map(int, os.listdir(f"/proc/{rank}/task")))[1]
        tasks = {"the hook's thread": f"{rank}/task/{hook}", "the agent": parent_of(rank)}
        before = {name: cpu_seconds(task) for name, task in tasks.items()}
        time.sleep(options.cost_seconds)
        for name, task in tasks.items():
            share = (cpu_seconds(task) - before[name]) / options.cost_seconds
            print(f"cost : {name} runs {100 * share:.2f}% of the time", flush=True)


def ddtrain(folder, options):
    """One of two ranks is stopped for a part of every 50 ms, as a throttled GPU would be."""
    data = Path(os.environ["DD_SOURCE"]) / "examples" / "ddlaunch.jsonl"
    train = ["ddtrain", "--model", os.environ["DD_MODEL"], "--data", data, "--out", "run"]
    train += ["--steps", 9999, "--batch", 12, "--threads", 1]
    with Job(folder / "ddtrain", "--nproc-per-node", 2, "--no-python", *train) as job:
        job.wait_for(r"step 2\b")
        (agent,) = children_of(children_of(job.keeper)[0])
        slow = max(children_of(agent))
        start = time.monotonic()

        def throttle():
            with stopped(slow):
                time.sleep(0.0125)
            time.sleep(0.0275)
            return job.warnings()

        (warning,) = wait_until(throttle, "a warning", 600)
        is_right = re.match("rank 1 on .* longer", warning) is not None
    print(f"ddtrain: {'right' if is_right else 'WRONG'} after {time.monotonic() - start:.0f} s")
    print(f"       {warning}", flush=True)


def main():
    parts = {part.__name__: part for part in (faults, healthy, cost, ddtrain)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), default=["faults", "cost"])
    parser.add_argument("--long", action="store_true")
    parser.add_argument("--faults", nargs="+", default=["stop", "sleep", "spin", "slow", "hot"])
    parser.add_argument("--side-by-side", type=int, default=4)
    parser.add_argument("--trials", type=int)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--hang-notice", type=int)
    options = parser.parse_args()
    options.trials = options.trials or (20 if options.long else 1)
    options.minutes = options.minutes or (30 if options.long else 1.5)
    options.hang_notice = options.hang_notice or (30 if options.long else 8)
    options.cost_seconds = 60 if options.long else 10
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        for part in options.parts:
            parts[part](Path(folder), options)


if __name__ == "__main__":
    main()
