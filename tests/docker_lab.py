"""testbed/docker-engine, images made of this machine's own programs, and stand-in RDMA."""

import io
import os
import re
import shutil
import sys
import tarfile
from pathlib import Path

from harness import TESTS, WORK, run

SCRIPT = TESTS / "testbed" / "docker-engine"
PROGRAMS = ["sh", "cat", "df", "id", "ls", "nproc", "sleep", "touch", "true"]
# What makes the small image a machine with Python and PyTorch.
PYTHON_MOUNTS = [f"--volume={path}:{path}:ro" for path in ("/usr", "/lib", sys.prefix)]
# Stands in for the NVIDIA Container Toolkit. Docker lists the GPUs in NVIDIA_VISIBLE_DEVICES.
TOOLKIT = "nvidia-container-runtime-hook"
# An adapter as the kernel shows it, in the host's own mount namespace.
ADD_RDMA = """
mount -t tmpfs tmpfs /sys/class && mkdir -p /sys/class/infiniband/mlx5_0/ports/1 &&
echo "$1" >/sys/class/infiniband/mlx5_0/ports/1/state &&
mkdir /run/dev && cp -a /dev/null /dev/zero /dev/urandom /dev/ptmx /run/dev &&
mkdir /run/dev/infiniband /run/dev/shm /run/dev/pts &&
mknod /run/dev/infiniband/uverbs0 c 1 3 && mount --bind /run/dev /dev
"""
# After ADD_RDMA, which gives the host a /dev of its own.
ADD_GPU_DEVICES = """
for name in 0 1 ctl -uvm; do mknod /dev/nvidia$name c 1 3; done
mount -t tmpfs tmpfs /proc/driver
mkdir -p /proc/driver/nvidia/gpus
cd /proc/driver/nvidia/gpus
mkdir 0000:1a:00.0 0000:22:00.0
echo 'Device Minor:  1' >0000:1a:00.0/information
echo 'Device Minor:  0' >0000:22:00.0/information
"""


def add_rdma(cluster, node, state="4: ACTIVE"):
    cluster.on(node, "sh", "-c", ADD_RDMA, "-", state)


def add_gpu_devices(cluster, node):
    """The driver's files for two GPUs of the stand-in nvidia-smi, numbered the other way round."""
    cluster.on(node, "sh", "-ec", ADD_GPU_DEVICES)


def libraries(*programs):
    return set(re.findall(r"(/\S+) \(0x", run("ldd", *programs, status=None).stdout))


def root_file_system(*extra_files):
    """A tar file. It has the libraries of ddlaunch too, whose agent a sanitized build needs."""
    prefix = Path(shutil.which("ddlaunch")).parents[1]
    programs = [f"/usr/bin/{name}" for name in PROGRAMS]
    ours = [prefix / "bin/ddlaunch", prefix / "libexec/ddlaunch/ddagent"]
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", dereference=True) as tar:
        for path in [*programs, *sorted(libraries(*programs, *ours)), *extra_files]:
            tar.add(path)
        tar.add("/bin/sh")
        folder = tarfile.TarInfo("tmp")
        folder.type, folder.mode = tarfile.DIRTYPE, 0o1777
        tar.addfile(folder)
    return data.getvalue()


class Engine:
    """An engine with the image "base", on the test host that the command `enter` leads to."""

    def __init__(self, folder, enter, has_toolkit=False):
        self.dir, self.enter, self.has_toolkit = Path(folder), enter, has_toolkit
        self.host = f"unix://{self.dir}/docker.sock"
        self.env = {**os.environ, "DOCKER_HOST": self.host, "DOCKER_BUILDKIT": "0"}

    def __enter__(self):
        assert WORK in self.dir.parents
        path = os.environ["PATH"]
        if self.has_toolkit:
            toolkit = self.dir.with_suffix(".toolkit")
            toolkit.mkdir()
            shutil.copy("/usr/bin/true", toolkit / TOOLKIT)
            path += f":{toolkit}"
        run(SCRIPT, "up", self.dir, *self.enter, env={**os.environ, "PATH": path})
        self.load("base", root_file_system())
        return self

    def __exit__(self, *_):
        run(SCRIPT, "down", self.dir)

    def docker(self, *arguments, **options):
        return run("docker", *arguments, env=self.env, **options)

    def load(self, name, tar):
        self.docker("import", "-c", "ENV PATH=/usr/bin", "-", name, input=tar, text=False)

    def containers(self):
        return self.docker("ps", "-aq").stdout.split()
