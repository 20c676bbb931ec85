"""The real cuDNN compiles our attention graphs, for GPUs that are only described."""

import json
import os
import re
from pathlib import Path

import pytest

from harness import run
from numerics.kit import BUILD

H100 = json.loads(Path(__file__).with_name("h100-device.json").read_text())
AMPERE = {"multiProcessorCount": 108, "maxSharedMemoryPerBlockOptin": 166912, "deviceVer": 800}
SMALLER = {**H100, **AMPERE, "maxSharedMemoryPerBlockOptin": 101376}
DEVICES = {
    "sm_80": {**H100, **AMPERE},
    "sm_86": {**SMALLER, "deviceVer": 860},
    "sm_89": {**SMALLER, "deviceVer": 890},
    "sm_90": H100,
    "sm_100": {**H100, "multiProcessorCount": 148, "deviceVer": 1000},
    "sm_120": {**SMALLER, "deviceVer": 1200},
}
# causal, masked, ragged, batch, queries, keys, heads, kv_heads, head_size
SHAPES = {
    "document": (1, 0, 0, 1, 4096, 4096, 32, 8, 128),
    "ragged": (1, 1, 1, 32, 1024, 1024, 32, 8, 128),
    "padded": (1, 1, 0, 8, 256, 256, 9, 3, 64),
    "video": (0, 1, 0, 1, 32760, 32760, 12, 12, 128),
    "many": (1, 1, 1, 1024, 4096, 4096, 32, 8, 128),  # more elements than 32 bits count
    "image": (0, 1, 0, 1, 32760, 257, 40, 40, 128),
}
CASES = {
    "sm_80": ["document", "padded", "video"],
    "sm_86": ["document"],
    "sm_89": ["padded"],
    "sm_90": list(SHAPES),
    "sm_100": ["ragged", "image"],
    "sm_120": ["padded"],
}


@pytest.fixture
def compile_graph(tmp_path):
    """The toolkit's stub is the driver, so a kernel that compiles then fails to load."""
    program = BUILD / "tests/gpu/cudnn_compile"
    if not program.exists():
        pytest.skip("this build has no CUDA backend")
    folders = re.findall(r"-L(\S+)", re.search("CUDA_LDFLAGS = .*", makefile())[0])
    stubs = [stub for folder in folders for stub in Path(folder).glob("stubs/libcuda.so")]
    if not stubs:
        pytest.skip("the CUDA toolkit has no stubs/libcuda.so")
    (tmp_path / "libcuda.so.1").symlink_to(stubs[0])
    env = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join([str(tmp_path), *folders])}
    return lambda device, *shape: run(program, json.dumps(device), *map(str, shape), env=env).stdout


def makefile():
    return (BUILD / "Makefile").read_text()


@pytest.mark.parametrize(
    ("device", "shape"), [(device, shape) for device, shapes in CASES.items() for shape in shapes]
)
def test_cudnn_compiles_both_passes_within_the_planned_workspace(compile_graph, device, shape):
    for backward in (0, 1):
        said = compile_graph(DEVICES[device], backward, *SHAPES[shape])
        assert said == "compiled\n" or "cuLibraryLoadData returned error" in said


def test_a_graph_that_cudnn_cannot_take_is_told_apart(compile_graph):
    assert "no engine" in compile_graph(H100, 1, *SHAPES["document"][:-1], 100)
