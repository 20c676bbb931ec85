"""Tells ddagent whether this rank is waiting for others, and where in its code it is.

A thread samples PyTorch's own record of collectives, so nothing is added to a training step. It
imports little, since every start of Python pays for it. launcher/core/pulse.c reads its lines.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found, unused-ignore]
import _thread
import atexit
import faulthandler
import gc
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FrameType, ModuleType
    from typing import Any

GPU_BACKENDS = ("nccl2", "nccl-lazy")  # whose recorders are asked for by name, in newer releases
REPORT_SECONDS = 0.25
SAMPLE_SECONDS = 0.04
TIME_PER_COST = 300  # each kind of look takes at most one part in so many of the time
FRAME_LIMIT = 100
BLOCKING_FOLDERS = ("torch/autograd/", "torch/distributed/", "torch/futures/", "torch/nn/parallel/")
IS_FUNCTION = 1  # CO_OPTIMIZED, which modules and classes that are being imported lack
WAITING_FILES = tuple(
    f"torch/distributed/{name}.py" for name in ("distributed_c10d", "rendezvous", "utils")
)
STORE_PARAMETERS = ("hostname", "port", "rank", "world_size")
PIPE = os.environ.get("DDLAUNCH_HEARTBEAT", "")


def send(text: str) -> None:
    try:
        pipe = os.open(PIPE, os.O_RDWR | os.O_NONBLOCK)
        try:
            os.write(pipe, text.encode(errors="replace"))
        finally:
            os.close(pipe)
    except OSError:
        pass


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")


class StoreCheck:
    """Sees where init_process_group looks for its store."""

    def __init__(self) -> None:
        self.given = dict(os.environ)
        self.is_finding = False

    def doubt(self, module: ModuleType, hostname: Any, port: Any, world_size: Any) -> str:
        """The name under which to report this address, if nobody is likely to listen there."""
        is_whole_job = str(world_size) == self.given.get("WORLD_SIZE")
        is_away = is_loopback(str(hostname)) and self.given.get("GROUP_RANK", "0") != "0"
        if is_away and is_whole_job and not is_loopback(self.given.get("MASTER_ADDR", "")):
            return "local_store"
        only_connects = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if hasattr(module, "_agent_store_serves"):  # rank 0 then hosts any other address
            only_connects = module._agent_store_serves(hostname, port)
        is_ours = str(port) == self.given.get("MASTER_PORT")
        return "store" if only_connects and not is_ours else ""

    def wrap(self, module: ModuleType) -> None:
        create = getattr(module, "_create_c10d_store", None)
        code = getattr(create, "__code__", None)
        if not create or not code or code.co_varnames[:4] != STORE_PARAMETERS:
            return

        def checked(hostname: str, port: int, rank: int, world_size: int, *a: Any, **k: Any) -> Any:
            try:
                doubt = self.doubt(module, hostname, port, world_size)
            except Exception:  # a change in PyTorch must not fail the program
                doubt = ""
            if doubt:
                send(f"{doubt}={hostname}:{port}\n")
            try:
                return create(hostname, port, rank, world_size, *a, **k)
            finally:
                if doubt:
                    send("store=\n")

        vars(module)["_create_c10d_store"] = checked

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch.distributed.rendezvous" or self.is_finding:
            return None
        from importlib.machinery import SourceFileLoader
        from importlib.util import find_spec

        self.is_finding = True
        try:
            spec = find_spec(name)
        finally:
            self.is_finding = False
        if spec and type(spec.loader) is SourceFileLoader:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                self.wrap(module)

            vars(spec.loader)["exec_module"] = execute_and_wrap
        return spec


class Recorder:
    """One of PyTorch's flight recorders. The unnamed one is Gloo's."""

    def __init__(self, dump: Any, *backend: str) -> None:
        self.dump = dump
        self.backend = backend
        self.text = b""
        self.entered = 0
        self.is_pending = False
        self.is_checked = True
        self.next_check = 0.0

    def read(self) -> None:
        text = self.dump(False, False, *self.backend)
        if text == self.text:
            return
        self.text = text
        groups = sys.modules["json"].loads(text).get("pg_status", {}).values()
        counts = [
            (int(group["last_enqueued_collective"]), int(group["last_completed_collective"]))
            for group in groups
        ]
        self.entered = sum(max(entered, 0) for entered, _ in counts)
        self.is_pending = any(entered > completed for entered, completed in counts)
        self.is_checked = False

    def check_pending(self) -> None:
        """Gloo may finish two collectives out of order, and then its counts differ for good."""
        if self.is_pending and not self.is_checked and time.monotonic() >= self.next_check:
            start = time.thread_time()
            self.is_pending = b'"retired":false' in self.dump(True, False, *self.backend)
            self.is_checked = True
            cost = time.thread_time() - start
            self.next_check = time.monotonic() + 2 * TIME_PER_COST * cost


class Sampler:
    def __init__(self) -> None:
        self.main_thread = _thread.get_ident()
        self.in_torch = _thread.allocate_lock()
        self.recorders: list[Recorder] = []
        self.samples = self.busy_samples = self.calls = self.entered = 0
        self.stack = ""

    def find_recorders(self) -> bool:
        """Whether there is a process group to look at."""
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        if getattr(getattr(c10d, "_world", None), "default_pg", None) is None:
            return False
        if not self.recorders and "json" in sys.modules:
            native = sys.modules["torch._C"]._distributed_c10d
            names = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
            self.recorders = [Recorder(getattr(native, name, lambda *_: b"{}")) for name in names]
            if "backend" in (getattr(getattr(native, names[0], None), "__doc__", "") or ""):
                self.recorders += [Recorder(native._dump_fr_trace_json, b) for b in GPU_BACKENDS]
        return bool(self.recorders)

    @staticmethod
    def main_thread_sleeps() -> bool:
        stat = os.open(f"/proc/self/task/{os.getpid()}/stat", os.O_RDONLY)
        try:
            return os.read(stat, 128).rpartition(b") ")[2].startswith(b"S")
        finally:
            os.close(stat)

    def sample(self) -> None:
        for recorder in self.recorders:
            recorder.read()
        on_cpu = self.recorders[0]
        self.samples += 1
        self.busy_samples += not (self.gpu_waits() or (on_cpu.is_pending and self.is_blocked()))

    def gpu_waits(self) -> bool:
        return any(recorder.is_pending for recorder in self.recorders[1:])

    def is_blocked(self) -> bool:
        """DDP sums its first gradients while it computes the rest, and that is no waiting."""
        frame = self.main_frame()
        file = frame.f_code.co_filename if frame else ""
        return any(part in file for part in BLOCKING_FOLDERS) and self.main_thread_sleeps()

    def main_frame(self) -> FrameType | None:
        # Before 3.12, a collection that starts inside _current_frames can deadlock.
        pauses = sys.version_info < (3, 12) and gc.isenabled()
        if pauses:
            gc.disable()
        try:
            return sys._current_frames().get(self.main_thread)
        finally:
            if pauses:
                gc.enable()

    def is_in_call(self, frame: FrameType | None) -> bool:
        """The recorders miss the rendezvous, new groups, and Gloo's send and recv."""
        if not frame or not frame.f_code.co_filename.endswith(WAITING_FILES):
            return False
        if not frame.f_code.co_flags & IS_FUNCTION:
            return False
        # A mark tells a new call from the same one; holding the frame would hold its tensors.
        self.calls += frame.f_trace_lines
        frame.f_trace_lines = False
        return True

    def changed_stack(self, frame: FrameType | None) -> str:
        lines = ["Stack\n"]
        while frame and len(lines) <= FRAME_LIMIT:
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n')
            frame = frame.f_back
        before, self.stack = self.stack, "".join(lines)
        return "" if self.stack == before else self.stack

    def waits_on(self, recorder: Recorder) -> bool:
        if recorder.is_pending and self.is_blocked():
            return True
        recorder.check_pending()
        return recorder.is_pending and recorder.is_checked

    def report(self, has_group: bool) -> str:
        entered = sum(recorder.entered for recorder in self.recorders)
        frame = self.main_frame() if entered == self.entered else None
        self.entered = entered
        is_waiting = self.is_in_call(frame)
        if has_group and not is_waiting:
            is_waiting = self.gpu_waits() or (bool(frame) and self.waits_on(self.recorders[0]))
        text = f"hook={os.getpid()}"
        if has_group or is_waiting or self.calls:
            text += (
                f" collectives={entered} calls={self.calls} waiting={is_waiting:d}"
                f" samples={self.samples} busy_samples={self.busy_samples}"
            )
        self.samples = self.busy_samples = 0
        return f"{text}\n{self.changed_stack(frame)}"

    def watch(self) -> None:
        reported = time.monotonic()
        pause = REPORT_SECONDS
        phase = 0.0
        while True:
            # Uneven pauses, so that the samples do not fall in step with the training loop.
            phase = (phase + 0.618034) % 1
            time.sleep(pause * (0.5 + phase))
            with self.in_torch:
                start = time.thread_time()
                has_group = self.find_recorders()
                if has_group:
                    self.sample()
                wanted = max(SAMPLE_SECONDS, TIME_PER_COST * (time.thread_time() - start))
                pause = min(0.8 * pause + 0.2 * wanted, 1) if has_group else REPORT_SECONDS
                if time.monotonic() - reported >= REPORT_SECONDS:
                    reported = time.monotonic()
                    send(self.report(has_group))

    def run(self) -> None:
        try:  # noqa: SIM105 (contextlib is slow to import)
            self.watch()
        except Exception:  # PyTorch's insides are not as we know them: the rank goes unwatched
            pass
        self.sign_off()

    def sign_off(self) -> None:
        """A wrapper script may go on without us, and must not seem to be waiting."""
        send("waiting=0 hook=0\nStack\n" if self.recorders or self.calls else "hook=0\nStack\n")

    def start(self) -> None:
        # When the GIL is held and the thread falls silent, the agent asks with this signal.
        faulthandler.register(
            _signal.SIGURG, os.open(PIPE, os.O_RDWR | os.O_NONBLOCK), all_threads=False
        )
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _thread.start_new_thread(self.run, ())
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        atexit.register(self.stop, os.getpid())
        send(f"hook={os.getpid()}\n")

    def stop(self, pid: int) -> None:
        """The thread must not be inside PyTorch while the interpreter shuts down."""
        if os.getpid() == pid:
            self.in_torch.acquire(timeout=1)
            self.sign_off()


def install() -> None:
    sys.meta_path.insert(0, StoreCheck())
    # The rank is the outermost Python. Its workers inherit the mark, and get no thread.
    pid = str(os.getpid())
    if os.environ.setdefault("DDLAUNCH_HOOKED", pid) == pid:
        Sampler().start()


if PIPE:
    try:  # noqa: SIM105 (contextlib is slow to import)
        install()
    except Exception:  # the rank then goes unwatched
        pass
