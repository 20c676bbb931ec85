"""What version 0.1.0 stored still opens, whole, and resumes.

That version wrote all of version-1/, apart from the inputs. Never write those files anew: a new
format gets a folder of its own. Each run was stopped after step 3, and undisturbed.* are the
metrics and the adapter of the same run to its end.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import run
from numerics import kit

STORED = Path(__file__).parent / "version-1"
RUNS = {
    "llama": {
        "data": "chats.jsonl",
        "eval_data": "chats.jsonl",
        "targets": "q,down",
        "seq_len": 90,
    },
    "wan": {"data": "prepared", "eval_data": "prepared", "targets": "self_attn.q"},
}
SHARED = {"batch": 2, "rank": 1, "dropout": 0.1, "schedule": "constant", "warmup": 2}


def write_model(family):
    """From RandomState, whose numbers never change."""
    if family == "llama":
        return kit.write_model(Path("model"))
    random = np.random.RandomState(0)
    weights = {
        name: (random.uniform(-1, 1, shape) / np.prod(shape[1:]) ** 0.5).astype(np.float32)
        for name, shape in json.loads(Path("shapes.json").read_text()).items()
    }
    save_file(weights, "model/transformer/diffusion_pytorch_model.safetensors")


@pytest.mark.parametrize("family", RUNS)
def test_a_run_resumes_on_its_data_and_ends_as_it_would_have(family, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / family, tmp_path / family))
    write_model(family)
    assert "resuming after step 3" in kit.train(steps=6, **SHARED, **RUNS[family]).stderr
    expected = map(json.loads, Path("undisturbed.jsonl").read_text().splitlines())
    for ours, theirs in zip(kit.metrics(), expected, strict=True):
        del theirs["seconds"]
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3)
    [adapter] = Path("out").glob("*.safetensors")
    assert kit.adapter_distance(load_file(adapter), load_file("undisturbed.safetensors")) < 2e-3


def within(old, new):
    """Later versions may add fields."""
    if isinstance(old, dict):
        return {key: within(value, new[key]) for key, value in old.items()}
    if isinstance(old, list):
        return [within(*pair) for pair in zip(old, new, strict=True)]
    return new


def test_a_job_record_gives_the_same_status_and_output(tmp_path, monkeypatch):
    shutil.copytree(STORED / "jobs", tmp_path / "ddlaunch/jobs")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    expected = json.loads((STORED / "status.json").read_text())
    status = json.loads(run("ddlaunch", "status", "--json", "run1").stdout)
    assert within(expected, status) == expected
    assert "run1" in run("ddlaunch", "status").stdout
    assert "rank 1 on node2 exited with code 3" in run("ddlaunch", "status", "run1").stdout
    [output] = STORED.glob("jobs/*/output.log")
    assert run("ddlaunch", "logs", "run1").stdout == output.read_text()
