"""Our store server beside PyTorch's: operations per server CPU-second, and large barriers.

The floor is a server that only waits, receives and sends: no store can beat it on those loads.
Needs root.
"""

import os
import resource
import statistics
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from timing import report

from store_wire import DRIVERS, Server, Wire, request

PYTORCH_SERVER = """
import socket, sys, torch.distributed as dist
listener = socket.create_server(("127.0.0.1", 0), backlog=65535)
port = listener.getsockname()[1]
store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
print(port, flush=True)
sys.stdin.read()
"""
REPEATS = 5
RANKS = 64


def cpu_seconds(server):
    """User and system time of all its threads."""
    tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def open_wires(server, count):
    wires = [Wire(server.port) for _ in range(count)]
    for wire in wires:
        wire.sync()
    return wires


def connect(server, count):
    return [
        dist.TCPStore("127.0.0.1", server.port, timeout=timedelta(seconds=60)) for _ in range(count)
    ]


# Each load connects, yields, does its work, and yields the count of operations.


def one_client_adds(server, prefix):
    (store,) = connect(server, 1)
    yield
    for _ in range(10000):
        store.add(prefix, 1)
    yield 10000


def one_client_sets_and_gets(server, prefix):
    (store,) = connect(server, 1)
    yield
    for number in range(5000):
        store.set(f"{prefix}/{number}", bytes(128))
        store.get(f"{prefix}/{number}")
    yield 10000


def ranks_gather(server, prefix):
    """Every rank publishes an address and reads everyone's."""
    stores = connect(server, RANKS)
    yield
    for turn in range(20):
        keys = [f"{prefix}/{turn}/{rank}" for rank in range(RANKS)]
        for store, key in zip(stores, keys, strict=True):
            store.set(key, bytes(128))
        for store in stores:
            store.multi_get(keys)
    yield 20 * RANKS * 2


def ranks_add_at_once(server, prefix, depth=1):
    wires, adds = open_wires(server, RANKS), request("add", prefix.encode(), 1)
    yield
    for _ in range(50):
        for wire in wires:
            wire.socket.sendall(adds * depth)
        for wire in wires:
            wire.read(8 * depth)
    yield 50 * RANKS * depth


def ranks_add_16_at_once(server, prefix):
    """Pipelined, which PyTorch's client never does. It shows the cost above the kernel's."""
    return ranks_add_at_once(server, prefix, depth=16)


def ranks_read_a_large_value(server, prefix):
    stores = connect(server, RANKS)
    yield
    stores[0].set(prefix, bytes(1 << 20))
    for store in stores:
        store.get(prefix)
    yield 1 + RANKS


def rate(load, server, prefix):
    steps = load(server, prefix)
    next(steps)
    before = cpu_seconds(server)
    return next(steps) / (cpu_seconds(server) - before)


def barrier_seconds(server, count):
    """Median wall time and server CPU time from the first arrival to the last release."""
    wires = open_wires(server, count)
    walls, cpus = [], []
    for repeat in range(REPEATS):
        arrival = request("barrier", b"%d/%d" % (count, repeat), count)
        start, before = time.perf_counter(), cpu_seconds(server)
        for wire in wires:
            wire.socket.sendall(arrival)
        assert all(wire.read(1) == b"\0" for wire in wires)
        walls.append(time.perf_counter() - start)
        cpus.append(cpu_seconds(server) - before)
    return statistics.median(walls), statistics.median(cpus)


def compare_rates(ours, theirs, floor):
    for what, load, floors in [
        ("one client's `add`", one_client_adds, [floor]),
        (f"{RANKS} clients' `add`", ranks_add_at_once, [floor]),
        ("one client's `set` and `get`", one_client_sets_and_gets, []),
        (f"{RANKS} ranks exchange addresses", ranks_gather, []),
        (f"{RANKS} ranks read 1 MiB", ranks_read_a_large_value, []),
        (f"{RANKS} clients pipeline 16 requests", ranks_add_16_at_once, []),
    ]:
        runs = [
            [rate(load, server, f"{load.__name__}{repeat}") for server in (ours, theirs, *floors)]
            for repeat in range(REPEATS)
        ]
        mine, peer, *most = [statistics.median(column) for column in zip(*runs, strict=True)]
        report(f"Store: {what}", mine, "PyTorch", peer, "ops/CPU-s", target=2)
        for limit in most:
            print(f"  a server that does no work: {limit:,.0f} ops/CPU-s, {limit / peer:.2f}x")


def compare_barriers(ours, theirs):
    print(f"\n{'barrier, ms (wall / server CPU)':34}{'ddlaunch':>18}{'PyTorch':>18}")
    for count in 1250, 2500, 5000, 10000:
        times = [barrier_seconds(server, count) for server in (ours, theirs)]
        cells = (f"{wall * 1e3:.1f} / {cpu * 1e3:.1f}".rjust(18) for wall, cpu in times)
        print(f"{count:,} connections".ljust(34), *cells, sep="")


def main():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # On one CPU, which the servers inherit. Waking an idle one costs a virtual machine more than
    # a request does, and whether that happens changes from run to run.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with (
        Server() as ours,
        Server("-c", PYTORCH_SERVER, program=sys.executable) as theirs,
        Server(program=DRIVERS / "store_floor") as floor,
    ):
        compare_rates(ours, theirs, floor)
        compare_barriers(ours, theirs)


if __name__ == "__main__":
    if sys.argv[1:] == ["isolated"]:
        main()
    else:
        # PyTorch's client looks up its peer's name, which a slow resolver makes take seconds.
        script = 'ip link set lo up && TORCH_CPP_LOG_LEVEL=ERROR exec "$@"'
        again = [sys.executable, __file__, "isolated"]
        os.execvp("unshare", ["unshare", "--net", "sh", "-c", script, "-", *again])
