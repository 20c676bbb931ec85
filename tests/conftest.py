"""Fixtures for the whole-program tests. They run what scripts/build installed."""

import contextlib
import signal

import pytest

from harness import Cluster
from launching import Job
from ssh_lab import Lab

# A shell starts background jobs with SIGINT ignored, which our children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def keep_the_machine_clean(tmp_path_factory):
    """Job records and local ranks' logs go with the tests' other files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
        yield


@pytest.fixture
def launch(tmp_path):
    """Starts ddlaunch in the background: launch(ARGUMENT..., on=CLUSTER)."""
    with contextlib.ExitStack() as jobs:
        yield lambda *arguments, **options: jobs.enter_context(Job(tmp_path, *arguments, **options))


@pytest.fixture(scope="session")
def shared_cluster():
    with Cluster(3) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Three sshd hosts and a workstation, with an empty working directory. Leave them unchanged."""
    shared_cluster.new_workdir()
    return shared_cluster


@pytest.fixture
def own_cluster():
    """The same, for a test that changes the hosts."""
    with Cluster(3) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def lab_cluster():
    with Cluster(3) as cluster:
        yield cluster


@pytest.fixture
def lab(lab_cluster):
    """Hosts whose ssh set-up a test may change through the Lab, which undoes it."""
    with Lab(lab_cluster) as lab:
        yield lab
