"""scripts/test-gpu's handling of its stages, with scripts in place of the programs."""

import os
import shutil
from pathlib import Path

import pytest

from harness import run

PROGRAMS = {
    "nvidia-smi": "echo 9.0",
    "python3": "",
    "compute-sanitizer": 'case "$*" in *racecheck*) echo hazard; exit 1; esac',
    "ddtrain": 'case "$*" in *1.3b*) exit 1;; *14b*) echo 14B ran;; *256*) sleep "$PAUSE"; esac',
}


@pytest.fixture
def stages(tmp_path):
    shutil.copytree(Path(os.environ["DD_SOURCE"], "scripts"), "scripts")
    folder = tmp_path / "build-gpu/bin"
    folder.mkdir(parents=True)
    for name, text in PROGRAMS.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    env = {"PATH": f"{folder}:/usr/bin:/bin", "DD_WORK": str(tmp_path), "OUT": str(tmp_path)}
    return lambda *names, status, **more: (
        run("scripts/test-gpu", *names, env={"PAUSE": "0", **env, **more}, status=status).stdout
    )


def test_a_failure_loses_no_other_result(stages):
    said = stages(status=1)
    for stage in ("tests", "bench", "llama", "profile"):
        assert f"{stage}: passed" in said
    assert "sanitizers: failed" in said and "racecheck: hazard" in said
    assert "wan: failed" in said and "14B ran" in Path("wan.log").read_text()
    stages("tests", "bench", status=0)


def test_it_ends_in_its_time_and_says_what_that_cost(stages):
    said = stages("bench", "llama", status=1, PAUSE="600", DD_GPU_SECONDS="2")
    assert "bench: ran out of time" in said or "bench: not run" in said
    assert "llama: not run" in said
