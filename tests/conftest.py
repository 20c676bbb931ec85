"""Fixtures for the whole-program tests. They run what scripts/build installed."""

import pytest

from harness import Cluster
from ssh_lab import Lab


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
