"""testbed/slurm-cluster: a controller and n1..n3, with four stand-in GPUs each."""

import os
import re
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import TESTS, WORK, run, wait_until


class Slurm:
    script = TESTS / "testbed" / "slurm-cluster"

    def __init__(self, grace=30, kill_wait=10):
        self.settings = {"SL_GRACE": str(grace), "SL_KILLWAIT": str(kill_wait)}

    def __enter__(self):
        if os.geteuid() != 0:
            pytest.skip("needs root, to make the Slurm nodes")
        self.dir = Path(tempfile.mkdtemp(prefix="slurm-", dir=WORK))
        self.dir.chmod(0o755)
        self.prefix = "sl" + secrets.token_hex(3)
        (self.dir / "bin").mkdir()
        shutil.copy(TESTS / "testbed" / "nvidia-smi", self.dir / "bin")
        self.env = {
            **{name: value for name, value in os.environ.items() if "SLURM" not in name},
            **self.settings,
            "SL_NAME": self.prefix,
            "SL_DIR": str(self.dir / "state"),
            "PATH": f"{self.dir / 'bin'}:{os.environ['PATH']}",
            "FAKE_GPUS": "4 NVIDIA L40S",
            "HOME": str(self.dir),
            "TMPDIR": str(self.dir),
        }
        run(self.script, "up", env=self.env)
        self.new_workdir()
        return self

    def __exit__(self, *_):
        run(self.script, "down", env=self.env)
        shutil.rmtree(self.dir)

    def new_workdir(self):
        self.workdir = Path(tempfile.mkdtemp(prefix="work-", dir=self.dir))

    def run(self, *command, env=None, **options):
        env = {**self.env, **(env or {})}
        return run(self.script, "run", *command, cwd=self.workdir, env=env, **options)

    def start(self, *command):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [self.script, "run", *command]
        return subprocess.Popen(command, cwd=self.workdir, env=self.env, text=True, **pipes)

    def submit(self, flags, line, **options):
        """A batch script of one line, whose output goes to the file `log`."""
        (self.workdir / "job.sh").write_text(f"#!/bin/sh\n{line}\n")
        command = ["sbatch", "--parsable", "-o", "log", *flags.split(), "job.sh"]
        return self.run(*command, **options).stdout.strip()

    def log(self):
        path = self.workdir / "log"
        return path.read_text() if path.exists() else ""

    def wait_for_log(self, text, count=1):
        wait_until(lambda: self.log().count(text) >= count, f"{text!r} in {self.workdir}/log")

    def show(self, job, key):
        return re.search(rf"\b{key}=(\S+)", self.run("scontrol", "show", "job", job).stdout)[1]

    def wait_for_rest(self, job):
        """The state that the job comes to, once it has left its nodes."""
        busy = ("RUNNING", "SIGNALING", "COMPLETING")
        return wait_until(lambda: (state := self.show(job, "JobState")) not in busy and state)

    def preempt(self):
        self.run("sbatch", "-p", "high", "-N3", "--exclusive", "-o", "/dev/null", "--wrap", "true")

    def hasten(self, job):
        """Cuts a requeued job's wait. Nodes refuse it in the second in which it was killed."""
        assert self.wait_for_rest(job) == "PENDING", self.log()
        self.run("scontrol", "update", f"jobid={job}", "StartTime=now+2")
        wait_until(lambda: self.show(job, "JobState") != "PENDING", "the next run")

    def clear(self):
        self.run("scancel", "--user=root")
        wait_until(lambda: not self.run("squeue", "-h").stdout, "an empty queue")
