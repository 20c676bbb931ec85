"""A ddlaunch in the background, and programs that misbehave when told to."""

import json
import os
import re
import signal
from pathlib import Path

import launching
from harness import TESTS, run

DDP = TESTS / "e2e" / "faulty_ddp.py"
PLAIN_PYTHON = "/usr/bin/python3"
H100 = "NVIDIA H100 80GB HBM3"


class Job(launching.Job):
    """Runs in `folder` under a name, and keeps its record there. `via` starts it elsewhere."""

    def __init__(self, folder, *arguments, env=None, via=(), name="job"):
        self.folder, self.via, self.name = Path(folder), via, name
        self.folder.mkdir(exist_ok=True)
        self.env = {**os.environ, "XDG_STATE_HOME": str(self.folder), **(env or {})}
        flags = ["--name", name, "--shutdown-timeout", 1]
        super().__init__(folder, *flags, *arguments, before=via, env=self.env)

    def __exit__(self, *failure):
        if self.process.poll() is None:
            self.ask("stop", self.name, status=None)
        super().__exit__(*failure)

    def said(self):
        return self.out + self.err

    def expect(self, pattern):
        self.wait_for(pattern)
        return re.search(pattern, self.said())

    def ask(self, *words, **options):
        return run(*self.via, "ddlaunch", *words, env=self.env, cwd=self.folder, **options).stdout

    def status(self):
        return json.loads(self.ask("status", "--json", self.name))

    def warnings(self):
        return re.findall(r"ddlaunch: warning: (.*)", self.said())

    def pid(self, rank):
        return int(self.expect(rf"rank {rank} is process (\d+)\n")[1])

    def stop_rank(self, rank):
        os.kill(self.pid(rank), signal.SIGSTOP)

    def tell(self, name, text):
        """Replaces a file in one step, so that its reader never sees a part."""
        (self.folder / "new").write_text(text)
        (self.folder / "new").replace(self.folder / name)


def line_of(marker, script=DDP):
    (number,) = [n for n, line in enumerate(script.read_text().split("\n"), 1) if marker in line]
    return number


def with_gpus(folder, inventory):
    """The environment of a job whose GPUs are those in the file `.fake-gpus` in its folder."""
    folder.mkdir(exist_ok=True)
    (folder / ".fake-gpus").write_text(inventory)
    return {"HOME": str(folder), "PATH": f"{TESTS / 'testbed'}:{os.environ['PATH']}"}
