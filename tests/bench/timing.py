"""Timing whole commands side by side, and reporting the result."""

import json
import os
import statistics
import subprocess
import time


def seconds(command, **options):
    """A command may be a function that prepares, untimed, and returns the words to run."""
    if callable(command):
        command = command()
    start = time.perf_counter()
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    result = subprocess.run(command, **quiet, **options)
    assert result.returncode == 0, result.stderr.decode()
    return time.perf_counter() - start


def medians(commands, repeats, **options):
    """Interleaved, after one run each to fill the caches."""
    runs = [[seconds(command, **options) for command in commands] for _ in range(repeats + 1)]
    return [statistics.median(column) for column in zip(*runs[1:], strict=True)]


def figure(value, unit):
    return f"{value:,.0f} {unit}" if value >= 1000 else f"{value:.3g} {unit}"


def report(what, ours, peer, theirs, unit, target=None):
    """Prints one comparison, and keeps it for `make bench`. A ratio above 1 is in our favour.

    More is better in a unit with a slash (tokens/s), and less in any other (s, MiB).
    """
    ratio = ours / theirs if "/" in unit else theirs / ours
    cells = [what, figure(ours, unit), f"{peer} {figure(theirs, unit)}"]
    print(f"{cells[0]}: {cells[1]}; {cells[2]}; {ratio:.2f}x", flush=True)
    if path := os.environ.get("DD_BENCH_ROWS"):
        with open(path, "a") as rows:
            print(json.dumps({"cells": cells, "ratio": ratio, "target": target}), file=rows)
