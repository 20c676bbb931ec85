"""Timing whole commands side by side."""

import statistics
import subprocess
import time


def seconds(command, **options):
    start = time.perf_counter()
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    result = subprocess.run(command, **quiet, **options)
    assert result.returncode == 0, result.stderr.decode()
    return time.perf_counter() - start


def medians(commands, repeats, **options):
    """Interleaved, after one run each to fill the caches."""
    runs = [[seconds(command, **options) for command in commands] for _ in range(repeats + 1)]
    return [statistics.median(column) for column in zip(*runs[1:], strict=True)]
