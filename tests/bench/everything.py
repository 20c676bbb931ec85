"""Runs the benchmarks, and prints their comparisons as one table, worst ratio first.

Exits with 1 if a script fails. A missed target is marked, since it is a result and not a fault.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import WORK

HERE = Path(__file__).parent
LEFT_OUT = {
    *("everything", "first_step", "llamas", "timing", "workstation"),  # not benchmarks
    *("gpu_kernels", "train_gpu"),  # scripts/test-gpu runs them
    *("chaos", "watch"),  # long trials of what is found, with no peer
}


def benchmarks():
    return [path.stem for path in sorted(HERE.glob("*.py")) if path.stem not in LEFT_OUT]


def succeeds(name, rows):
    print(f"\n== {name}", flush=True)
    start = time.monotonic()
    env = {**os.environ, "DD_BENCH_ROWS": rows}
    status = subprocess.run([sys.executable, HERE / f"{name}.py"], env=env).returncode
    print(f"({time.monotonic() - start:.0f} s)")
    return status == 0


def print_table(rows):
    print("\n| | Ours | Peer | Ratio | Target |\n|---|---|---|---|---|")
    for row in sorted(rows, key=lambda row: row["ratio"]):
        ratio, target = row["ratio"], row["target"]
        verdict = f"{target:g}×{', missed' if ratio < target else ''}" if target else ""
        print(f"| {' | '.join(row['cells'])} | {ratio:.3g}× | {verdict} |")


def main(names):
    with tempfile.NamedTemporaryFile("r", dir=WORK) as rows:
        failed = [name for name in names or benchmarks() if not succeeds(name, rows.name)]
        print_table(map(json.loads, rows))
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
