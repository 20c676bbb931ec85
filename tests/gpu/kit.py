"""ddtrain on a GPU, or on the stand-in for one."""

from pathlib import Path

import pytest

from harness import run
from numerics import kit

SMALL = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 64, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 1}
# Two ranks may share a GPU if NCCL takes them for two hosts, which then talk over loopback.
AS_TWO_HOSTS = 'NCCL_HOSTID=host$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec "$@"'
TWO_RANKS = ["--nproc-per-node=2", "sh", "-c", AS_TWO_HOSTS, "sh"]


def has_gpu():
    return any(Path("/dev").glob("nvidia[0-9]*"))


def command(*words, **options):
    return kit.command(*words, **{"device": "cuda", **options})


def ddtrain(*words, status=0, **options):
    result = run(*command(*words, **options), status=None)
    if "fp8 needs 8.9" in result.stderr and status == 0:
        pytest.skip("this GPU has no FP8")
    assert result.returncode == status, result.stdout + result.stderr
    return result
