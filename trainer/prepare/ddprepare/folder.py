"""The prepared folder, and how ranks share the work of filling it.

A file is named after all that decides its contents, and appears whole or not at all. So what exists
is done, and ranks need no messages: each does its share, then whatever is still missing, under a
lock for each file. Hosts without a shared disk each end up with a whole folder.
"""

import fcntl
import hashlib
import json
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from ddprepare import Unusable

VERSION = 1
INDEX = "prepared.json"

Made = tuple[dict[str, Tensor], str]  # a file's tensors, and a few words about them


@dataclass(frozen=True)
class Task:
    file: str
    name: str  # of a clip that needs it
    make: Callable[[], Made]


def file_name(kind: str, *causes: object) -> str:
    digest = hashlib.sha256(repr((VERSION, *causes)).encode())
    return f"{kind}/{digest.hexdigest()[:32]}.safetensors"


def printable(text: str) -> str:
    """A file's name may hold any bytes."""
    return text.encode(errors="backslashreplace").decode()


def say(text: str) -> None:
    print(f"ddprepare: {text}", file=sys.stderr, flush=True)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rank = int(os.environ.get("RANK", 0))
        self.ranks = int(os.environ.get("WORLD_SIZE", 1))
        self.failures: dict[str, str] = {}  # why, by file
        path.mkdir(parents=True, exist_ok=True)

    def has(self, file: str) -> bool:
        return (self.path / file).exists()

    def read(self, file: str, tensor: str) -> Tensor:
        return load_file(self.path / file)[tensor]

    @contextmanager
    def claim(self, file: str, wait: bool) -> Iterator[bool]:
        """Locks one byte of one lock file. A rank that dies lets go of it."""
        byte = int.from_bytes(hashlib.sha256(file.encode()).digest()[:6], "big")
        with (self.path / ".prepare.lock").open("ab") as lock:
            claimed = True
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, byte)
            except (BlockingIOError, PermissionError):
                claimed = False
            yield claimed

    def write(self, file: str, contents: bytes) -> None:
        """Under its claim, which on some cluster file systems holds only within a host."""
        path = self.path / file
        unfinished = path.with_name(f".{path.name}.{socket.gethostname()}.tmp")
        path.parent.mkdir(exist_ok=True)
        try:
            with unfinished.open("wb") as output:
                output.write(contents)
                output.flush()
                os.fsync(output.fileno())
            unfinished.replace(path)
        except OSError as problem:
            unfinished.unlink(missing_ok=True)
            raise OSError(problem.errno, problem.strerror, str(path)) from None

    def is_open(self, task: Task) -> bool:
        return task.file not in self.failures and not self.has(task.file)

    def make(self, task: Task) -> str:
        try:
            tensors, told = task.make()
            if not all(torch.isfinite(tensor).all() for tensor in tensors.values()):
                raise Unusable("its encoding holds numbers that are not finite")
        except Unusable as problem:
            self.failures[task.file] = str(problem)
            return f"left out, as {problem}"
        (self.path / INDEX).unlink(missing_ok=True)  # it lists an earlier state of the data
        self.write(task.file, save({name: each.contiguous() for name, each in tensors.items()}))
        return told

    def work(self, label: str, tasks: list[Task], wait: bool) -> None:
        tasks = [task for task in tasks if self.is_open(task)]
        for number, task in enumerate(tasks, 1):
            with self.claim(task.file, wait) as claimed:
                if claimed and self.is_open(task):
                    told = self.make(task)
                    print(f"{label} {number}/{len(tasks)} {task.name}: {told}", flush=True)

    def fill(self, label: str, wanted: Iterable[Task]) -> None:
        """Returns when each file exists, or has failed on this rank."""
        tasks = list({task.file: task for task in wanted}.values())
        self.work(label, tasks[self.rank :: self.ranks], wait=False)
        for wait in (False, True):
            self.work(f"{label} of other ranks", tasks[::-1], wait)

    def write_index(self, clips: list[dict[str, str]], skipped: dict[str, str]) -> None:
        index = {
            "format": "ddprepare",
            "version": VERSION,
            "clips": [{key: printable(text) for key, text in clip.items()} for clip in clips],
            "skipped": {printable(name): printable(why) for name, why in skipped.items()},
        }
        with self.claim(INDEX, wait=True):
            self.write(INDEX, json.dumps(index, indent=1, ensure_ascii=False).encode() + b"\n")
