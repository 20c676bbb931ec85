"""Input past a limit of docs/limits.md is refused by name, in little memory and time."""

import functools
import resource
import shutil

import pytest

from harness import run

MIB = 1 << 20
VARIABLES = " ".join(f"V{k}=" for k in range(256))


@functools.cache
def is_sanitized():
    return "libasan" in run("ldd", shutil.which("ddlaunch")).stdout


def cap():
    """Processor time, since a busy machine stretches the other kind."""
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    if not is_sanitized():  # whose shadow memory takes terabytes of addresses
        resource.setrlimit(resource.RLIMIT_AS, (256 * MIB, 256 * MIB))


def capped(folder, *command, status):
    is_sanitized()
    return run(*command, cwd=folder, preexec_fn=cap, status=status).stderr


HOST_FILES = {
    "hosts": (lambda: "n[1-99999]r[1-99999]x[1-99999]", "limit of 100000 hosts"),
    "hosts in a job": (lambda: "n[1-100000]", "a job can have 16384 hosts"),
    "hosts left out": (lambda: "^n[1-99999]\n" * 9999, "limit of 100000 hosts"),
    "a name": (lambda: "n" * MIB, "at most 255 bytes"),
    "slots": (lambda: "n slots=1025", "1024"),
    "repeats": (lambda: "n\n" * 8 * MIB, "more than 1024 slots"),
    "GPUs": (lambda: "n gpus=0-99999999999", "1023"),
    "variables": (lambda: f"n {VARIABLES} MORE=", "more than 256 variables"),
    "large settings": (lambda: "n[1-9999] A=" + "x" * MIB, "exceed 64 MiB"),
    "many settings": (lambda: f"n[1-99999] {VARIABLES}", "exceed 64 MiB"),
    "a line": (lambda: "n," * 15 * MIB, "a line is at most 4 MiB"),
    "a full line": (lambda: "n," * 2 * MIB, "already on line 1"),
    "a file": (lambda: "\n" * 33 * MIB, "limit"),
    "includes": (lambda: "#include hosts", "more than 64 includes"),
    "large includes": (lambda: "#include hosts" + "\n" * 30 * MIB, "exceed 32 MiB"),
    "an endless file": (lambda: "#include /dev/zero", "limit"),
}


@pytest.mark.parametrize("case", HOST_FILES)
def test_a_host_file(tmp_path, case):
    text, cause = HOST_FILES[case]
    (tmp_path / "hosts").write_text(text())
    # The bad --env is read last, so that a file which got through would lead to no login.
    assert cause in capped(tmp_path, "ddlaunch", "-H", "hosts", "--env=", "true", status=2)
    (tmp_path / "hosts").unlink()


def test_ddshs_includes(tmp_path):
    for k in range(12):
        (tmp_path / f"{k}").write_text(f"#include {k + 1}\n" * 10)
    (tmp_path / "12").write_text("")
    (tmp_path / "loop").write_text("#include loop")
    for name, cause in ("^0", "more than 4096 includes"), ("^loop", "deeper than 16"):
        assert cause in capped(tmp_path, "ddsh", "-Rexec", "-w", name, "true", status=2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--nproc-per-node 1025", "1024"),
        ("--nnodes 16385", "16384"),
        ("--fanout 16385", "16384"),
        ("--max-restarts 99999999999999999999", "536870911"),
        ("--node-timeout 400d", "year"),
        (f"--name {'n' * 49}", "48"),
    ],
)
def test_a_flag(tmp_path, flags, cause):
    assert cause in capped(tmp_path, "ddlaunch", *flags.split(), "true", status=2)


def test_deepspeeds_environment_file(cluster):
    def launch(lines, status):
        (cluster.workdir / ".deepspeed_env").write_text("\n".join(lines))
        command = cluster.command("ddlaunch", "--image=none" if status == 2 else "-wnode1", "true")
        return capped(cluster.workdir, *command, status=status)

    assert "1 MiB" in launch((f"V{k}={'x' * 100000}" for k in range(200)), 2)
    assert "4096 variables" in launch((f"V{k}=" for k in range(5000)), 2)
    swelling = [f"A={'x' * 100000}", *(f"V{k}=$A" for k in range(4000))]
    assert "Argument list too long" in launch(swelling, 127)


def test_a_line_and_a_heartbeat_without_an_end_take_no_memory(tmp_path):
    flood = 'head -c 300M /dev/zero | tr "\\0" x | tee "$DDLAUNCH_HEARTBEAT"'
    launch = f"ddlaunch --nproc-per-node 2 --log-dir /dev/null sh -c '[ $RANK = 0 ] || {flood}'"
    assert int(capped(tmp_path, "sh", "-c", f"{launch} | wc -l >&2", status=0)) == 300


def test_too_few_open_files_are_named(tmp_path):
    launch = ["prlimit", "--nofile=200", "ddlaunch", "--nproc-per-node=100", "sleep", "600"]
    assert "Too many open files" in capped(tmp_path, *launch, status=127)
