"""A ddlaunch running in the background, and the processes of its job."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from harness import DEADLINE, is_running, wait_until

# A rank that says who it is, and then waits.
ANNOUNCE = 'echo "up attempt=$TORCHELASTIC_RESTART_COUNT rank=$RANK pid=$$ on=$DDLAUNCH_HOST"'
SLEEPER = ["sh", "-c", f"{ANNOUNCE}; exec sleep 600"]


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def children_of(pid):
    listing = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout
    return [int(child) for child in listing.split()]


def wait_until_gone(*pids):
    wait_until(lambda: not any(map(is_running, pids)), f"processes {pids} to end")


class Job:
    def __init__(self, folder, *arguments, on=None, before=(), **options):
        files = Path(tempfile.mkdtemp(dir=folder))
        self.out_path, self.err_path = files / "out", files / "err"
        command = [*before, "ddlaunch", *map(str, arguments)]
        with self.out_path.open("w") as out, self.err_path.open("w") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **options}
            options.setdefault("cwd", on.workdir if on else folder)
            self.process = subprocess.Popen(
                on.command(*command) if on else command, start_new_session=True, **options
            )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.process.kill()
        self.process.wait()
        if failure or "PYTEST_CURRENT_TEST" in os.environ:
            print(self.out[-3000:], self.err[-6000:])

    @property
    def out(self):
        return self.out_path.read_text(errors="replace")

    @property
    def err(self):
        return self.err_path.read_text(errors="replace")

    @property
    def last_line(self):
        return self.err.splitlines()[-1]

    def wait_for(self, pattern, count=1):
        """Returns the matches in stdout and stderr, once there are enough."""

        def matches():
            has_ended = self.process.poll() is not None
            found = re.findall(pattern, self.out + self.err)
            assert len(found) >= count or not has_ended, f"ended before {pattern!r}"
            return found if len(found) >= count else None

        return wait_until(matches, repr(pattern))

    def ranks(self, count, attempt=0):
        """The pids of ranks that ran ANNOUNCE, in rank order."""
        found = self.wait_for(rf"up attempt={attempt} rank=(\d+) pid=(\d+) ", count)
        return [pid for _, pid in sorted((int(rank), int(pid)) for rank, pid in found)]

    def hosts(self, count, attempt=0):
        found = self.wait_for(rf"up attempt={attempt} rank=(\d+) pid=\d+ on=(\S+)\n", count)
        return [host for _, host in sorted((int(rank), host) for rank, host in found)]

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self):
        return self.process.wait(DEADLINE)

    @property
    def keeper(self):
        return wait_until(lambda: children_of(self.process.pid), "the keeper")[0]


@contextlib.contextmanager
def stopped(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
