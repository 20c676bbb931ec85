"""safetensors against the library of that name, and finding a model."""

import json
import struct

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from data.kit import Driver, Refused


def make_tensors():
    chance = np.random.default_rng(0)
    return {
        "layer.wide": chance.random((300, 70), dtype=np.float32),
        "layer.half": chance.random(3).astype(np.float16),
        "scalar": np.array(2.5, dtype=np.float32),
        "empty": np.zeros((0, 4), dtype=np.float32),
    }


def save_sharded(folder, tensors):
    names = {name: f"part-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for shard in set(names.values()):
        save_file({k: v for k, v in tensors.items() if names[k] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


def test_reading_and_writing(driver, tmp_path):
    tensors = make_tensors()
    save_file(tensors, tmp_path / "model.safetensors", metadata={"note": 'é "x"'})
    answer = driver("tensors", model=tmp_path, copy=tmp_path / "copy")
    assert answer["tensors"] == {
        name: [f"F{8 * t.itemsize}", [*t.shape], t.tobytes().hex()] for name, t in tensors.items()
    }
    with safe_open(tmp_path / "copy", "np") as copy:
        assert copy.metadata() == {"note": 'é "x"'}
        assert sorted(copy.keys()) == sorted(tensors)
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(copy.get_tensor(name), tensor, strict=True)
    with pytest.raises(Refused, match="cannot write .*nowhere/copy"):
        driver("tensors", model=tmp_path, copy=tmp_path / "nowhere/copy")
    assert {path.name for path in tmp_path.iterdir()} == {"model.safetensors", "copy"}


def test_the_fingerprint_sees_one_bit_but_not_sharding(driver, tmp_path):
    tensors = make_tensors()
    save_sharded(tmp_path, tensors)
    sharded = driver("tensors", model=tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    assert driver("tensors", model=tmp_path) == sharded
    tensors["layer.wide"].view(np.uint32)[171, 33] ^= 1
    save_file(tensors, tmp_path / "model.safetensors")
    assert driver("tensors", model=tmp_path)["fingerprint"] != sharded["fingerprint"]


def test_broken_folders(driver, tmp_path):
    with pytest.raises(Refused, match="has neither model.safetensors nor"):
        driver("tensors", model=tmp_path)
    tensors = make_tensors()
    save_sharded(tmp_path, tensors)
    shard = tmp_path / "part-1.safetensors"
    save_file(tensors, shard)
    with pytest.raises(Refused, match="is in two shards"):
        driver("tensors", model=tmp_path)
    save_file({"empty": tensors["empty"]}, shard)
    with pytest.raises(Refused, match="lists tensor layer.half, but no shard has it"):
        driver("tensors", model=tmp_path)
    shard.unlink()
    with pytest.raises(Refused, match="cannot open .*part-1.safetensors"):
        driver("tensors", model=tmp_path)


def file_with(**changes):
    entry = {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8], **changes}
    header = json.dumps({"t": entry}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(8)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "not a safetensors file"),
        (b"\xff" * 20, "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (file_with()[:20], "cut short"),
        (file_with()[:-1], "tensor t: .*past the end"),
        (struct.pack("<Q", 2) + b"[]", "not a JSON object"),
        (file_with(data_offsets=[2**63 - 9, 2**63 - 1]), "past the end"),
        (file_with(data_offsets=[8, 0]), "data_offsets"),
        (file_with(data_offsets=[-8, 0]), "data_offsets"),
        (file_with(shape=[2, 3]), "do not fit"),
        (file_with(shape=[2**62 + 1, 4]), "do not fit"),
        (file_with(shape=[-2, -2]), "not a size"),
        (file_with(shape=[1] * 9), "at most 8"),
    ],
    ids=range(13),
)
def test_broken_files(driver, tmp_path, content, complaint):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(Refused, match=f"model.safetensors: .*{complaint}"):
        driver("tensors", model=tmp_path)


def test_a_type_that_we_do_not_use_keeps_its_name(driver, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(file_with(dtype="F8_E4M3", shape=[8]))
    assert driver("tensors", model=tmp_path)["tensors"]["t"][0] == "F8_E4M3"


def test_cache_variables_in_their_order(tmp_path):
    places = [
        ("TRANSFORMERS_CACHE", ""),
        ("HOME", ".cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HF_HOME", "hub"),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HUB_CACHE", ""),
    ]
    env = {"HOME": str(tmp_path)}
    for variable, below in places:
        base = tmp_path / "in" / variable
        repository = base / below / "models--org--model"
        for folder in ["refs", "snapshots/aaa", "snapshots/bbb", "snapshots/ccc"]:
            (repository / folder).mkdir(parents=True)
        (repository / "refs/main").write_text("bbb")
        env[variable] = f"~/../{variable}" if variable == "HF_HOME" else str(base)
        with Driver(env) as driver:
            found = driver("find", model="org/model")["folder"]
        assert (repository / "snapshots/bbb").samefile(found)


def test_a_missing_model_says_how_to_get_it(driver, tmp_path):
    assert driver("find", model=tmp_path)["folder"] == str(tmp_path)
    with pytest.raises(Refused, match="`hf download org/absent`"):
        driver("find", model="org/absent")
    with pytest.raises(Refused, match="cannot open the model folder .*absent: No such file"):
        driver("find", model=tmp_path / "absent")
    with pytest.raises(Refused, match="is a file; name the folder"):
        driver("find", model=__file__)
