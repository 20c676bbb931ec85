"""The store's protocol on plain sockets, and our server as a process, for tests and benchmarks."""

import os
import socket
import struct
import subprocess
from pathlib import Path

DRIVERS = Path(os.environ["DD_SOURCE"]) / os.environ.get("DD_BUILD", "build") / "tests" / "drivers"
GREETING = b"\0" + struct.pack("<I", 0x3C85F7CE)
QUERIES = [
    *("validate", "set", "compare_set", "get", "add", "check", "wait", "num_keys", "delete_key"),
    *("append", "multi_get", "multi_set", "cancel_wait", "ping", "queue_push", "queue_pop"),
    *("queue_len", "list_keys", "barrier"),
]


def encode(*fields):
    """Integers as 8 bytes, and bytes after their length."""
    return b"".join(
        struct.pack("<q", field) if isinstance(field, int) else encode(len(field)) + field
        for field in fields
    )


def request(query, *fields):
    return bytes([QUERIES.index(query)]) + encode(*fields)


class Wire:
    def __init__(self, port, greeting=GREETING):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(greeting)

    def send(self, query, *fields):
        self.socket.sendall(request(query, *fields))

    def read(self, count):
        data = bytearray()
        while len(data) < count:
            piece = self.socket.recv(min(count - len(data), 1 << 20))
            assert piece, "the server closed the connection"
            data += piece
        return bytes(data)

    def integer(self):
        return struct.unpack("<q", self.read(8))[0]

    def value(self):
        return self.read(self.integer())

    def sync(self):
        """Returns once all that was sent has been executed, and fails if a reply was pending."""
        self.socket.sendall(request("ping") + b"sync")
        assert self.read(4) == b"sync"


class Server:
    """A program that prints a port and serves there until its input ends; ours by default."""

    def __init__(self, *arguments, program=DRIVERS / "store_serve"):
        self.process = subprocess.Popen(
            [program, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.port = int(self.process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0
