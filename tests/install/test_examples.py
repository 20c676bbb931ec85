"""The files in examples/, run as their comments say."""

import contextlib
import io
import shutil
import subprocess
import tarfile
from pathlib import Path

from docker_lab import Engine, libraries, root_file_system
from harness import DEADLINE, TESTS, Cluster
from numerics.kit import command, write_model, write_samples
from slurm_lab import Slurm

EXAMPLES = TESTS.parent / "examples"
PREFIX = Path(shutil.which("ddlaunch")).parents[1]


def test_train_py_crashes_and_resumes(cluster):
    shutil.copy(EXAMPLES / "train.py", cluster.workdir)
    result = cluster.run(
        "ddlaunch", "-w=node[1-2]", "--max-restarts=1", "train.py", "--crash-at=25"
    )
    assert "first cause: rank 1 on node2" in result.stderr
    assert "resuming after step 20" in result.stdout
    assert float(result.stdout.rpartition("step 50: loss ")[2]) < 0.01


def test_train_sbatch_trains_with_a_rank_for_each_gpu():
    with Slurm() as slurm:
        write_model(slurm.workdir / "model")
        write_samples(slurm.workdir / "data.jsonl", 23)
        shutil.copy(EXAMPLES / "train.sbatch", slurm.workdir)
        smaller = ["--gpus-per-node=2", "--cpus-per-gpu=1", "--output=log", "--parsable"]
        job = slurm.run("sbatch", *smaller, "train.sbatch", *command(steps=3)[1:]).stdout.strip()
        slurm.wait_for_log("the adapter is in")
        assert slurm.wait_for_rest(job) == "COMPLETED"
        assert "3 steps on 4 ranks" in slurm.log()


def image_with_gpus():
    """What the Dockerfile gives, and the stand-in nvidia-smi with what that needs."""
    tools = ["/bin/bash", "/usr/bin/cksum", "/usr/bin/seq"]
    data = io.BytesIO(root_file_system(*tools, *libraries(*tools) - libraries("/bin/ls")))
    with tarfile.open(fileobj=data, mode="a") as tar:
        tar.add(TESTS / "testbed/nvidia-smi", "usr/bin/nvidia-smi")
        for name in ("bin/ddlaunch", "libexec/ddlaunch/ddagent"):
            tar.add(PREFIX / name, f"usr/{name}")
    settings = [
        'ENTRYPOINT ["ddlaunch"]',
        "WORKDIR /work",
        'ENV PATH=/usr/bin FAKE_GPUS="2 NVIDIA L40S"',
    ]
    return data.getvalue(), [f"--change={setting}" for setting in settings]


def test_two_servers_sh_makes_one_job_of_both():
    image, settings = image_with_gpus()
    with Cluster(2) as cluster, contextlib.ExitStack() as stack:
        script, servers = shutil.copy(EXAMPLES / "two-servers.sh", cluster.dir), []
        for node in cluster.nodes:
            enter = [cluster.script, "on", cluster.dir, node]
            engine = stack.enter_context(Engine(cluster.dir / node, enter, has_toolkit=True))
            engine.docker("import", *settings, "-", "ddlaunch", input=image, text=False)
            line = [script, "node1", "sh", "-c", "echo $RANK of $WORLD_SIZE >rank$RANK"]
            env = {**engine.env, "DDLAUNCH_SECRET": "the same on both"}
            servers.append(subprocess.Popen([*enter, "env", "-C", cluster.workdir, *line], env=env))
            stack.callback(servers[-1].kill)
        assert [server.wait(DEADLINE) for server in servers] == [0, 0]
        written = sorted(path.read_text() for path in cluster.workdir.glob("rank*"))
        assert written == [f"{rank} of 4\n" for rank in range(4)]
