"""Where one step's time goes on a GPU, by kernel, from Nsight Compute.

    python tests/bench/gpu_kernels.py --shape llama-3-8b --layers 4 [OPTION of ddtrain bench...]

Kernels run one at a time here, so the gaps between them are not counted. Products take cuBLASLt's
first algorithm. The longest come last.
"""

import csv
import os
import subprocess
import sys
import tempfile
from collections import defaultdict

TIME = "gpu__time_duration.sum"
NCU = ["ncu", "--clock-control=none", "--cache-control=none", f"--metrics={TIME}", "--csv"]
NCU += ["--page=raw", "--print-units=base", "--print-kernel-base=function"]


def last_step(lines):
    """The optimizer's kernel ends each step."""
    launches = list(csv.DictReader(line for line in lines if line.startswith('"')))
    ends = [at for at, launch in enumerate(launches) if "adamw" in launch["Kernel Name"]]
    return launches[ends[-2] + 1 : ends[-1] + 1] if len(ends) > 1 else []


def summarise(launches):
    microseconds = defaultdict(list)
    for launch in launches:
        name = f"{launch['Kernel Name'][:90]} {launch['Grid Size']}"
        microseconds[name].append(float(launch[TIME].replace(",", "")) / 1000)
    whole = sum(map(sum, microseconds.values()))
    for name, times in sorted(microseconds.items(), key=lambda item: sum(item[1])):
        span = f"{min(times):.0f}-{max(times):.0f} us"
        print(f"{sum(times) / whole:6.1%} {len(times):4} x {span:14} {name}")
    print(f"{len(launches)} kernels in {whole / 1000:.1f} ms:", *sys.argv[1:])


def main():
    bench = ["ddtrain", "bench", "--device=cuda", "--steps=1", *sys.argv[1:]]
    with tempfile.NamedTemporaryFile("r") as log:
        command = [*NCU, f"--log-file={log.name}", "--force-overwrite", *bench]
        status = subprocess.run(
            command, env={**os.environ, "DDLORA_PRODUCTS": "untimed"}
        ).returncode
        with open(log.name) as written:
            lines = written.readlines()
    if status or not (launches := last_step(lines)):
        print(*lines[-20:], "there is no whole step in what ncu recorded", sep="")
        return 1
    summarise(launches)
    return 0


if __name__ == "__main__":
    sys.exit(main())
