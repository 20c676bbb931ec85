import os
import shutil
from pathlib import Path

import pytest

from gpu.kit import SMALL, has_gpu
from numerics.kit import BUILD, write_model, write_samples


def pytest_runtest_logreport(report):
    """Time on a GPU is scarce, and a run that is cut short never gets to its summary."""
    if report.failed and has_gpu():
        print(f"\n{report.nodeid}\n{report.longreprtext}\n{report.capstdout}", flush=True)


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(Path("model"), **SMALL)
    write_samples(Path("data.jsonl"), 12)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a copy of libddlora first in the search path, with the stand-in's module beside it."""
    module = BUILD / "tests/gpu/stand_in/.libs/ddlora-cuda.so"
    if not module.exists():
        pytest.skip("this build has no stand-in for a GPU")
    folder = tmp_path / "lib"
    (folder / "ddlaunch").mkdir(parents=True)
    shutil.copy(BUILD / "trainer/.libs/libddlora.so.0", folder)
    (folder / "ddlaunch" / module.name).symlink_to(module)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def real():
    if not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["real", "stand_in"])
def gpu(request):
    request.getfixturevalue(request.param)
    return request.param
