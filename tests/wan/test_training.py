"""ddtrain on video: adapter files, ranks, resuming, and what it refuses."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import run
from numerics.kit import column, ranks, run_ranks, saved_steps
from wan import kit

COMFY_MODULES = [f"{part}_attn.{name}" for part in ("self", "cross") for name in "qkvo"]
MIXED = [(4, 16, 16), (1, 4, 4), (1, 8, 4), (2, 2, 14), (3, 6, 10), (1, 2, 2), (2, 8, 8)]


@pytest.fixture(autouse=True)
def model_and_clips(work, pipelines):
    shutil.copytree(pipelines[False], "model")
    kit.write_clips("clips", MIXED)


def adapter(out="out"):
    return load_file(Path(out, kit.ADAPTER))


def edit(path, **changes):
    Path(path).write_text(json.dumps({**json.loads(Path(path).read_text()), **changes}))


def test_the_defaults_and_the_names_that_comfyui_reads(pipelines):
    kit.write_clips("with-images", i2v=True)
    kit.train(model=pipelines[True], data="with-images", lr=None, batch=None, dtype=None)
    modules = [*COMFY_MODULES, "cross_attn.k_img", "cross_attn.v_img"]
    shapes = {"lora_A.weight": (32, 64), "lora_B.weight": (64, 32), "alpha": ()}
    assert {name: tuple(tensor.shape) for name, tensor in adapter().items()} == {
        f"diffusion_model.blocks.{block}.{module}.{kind}": shape
        for block in range(3)
        for module in modules
        for kind, shape in shapes.items()
    }
    assert {tensor.item() for name, tensor in adapter().items() if "alpha" in name} == {32}
    assert column("lr") == [5e-5]


@pytest.mark.parametrize("i2v", [False, True])
@pytest.mark.parametrize("targets", ["all", "to_k,self_attn.o"])
def test_diffusers_and_init_adapter_both_load_what_was_trained(pipelines, i2v, targets):
    kit.write_clips("held", i2v=i2v)
    usual = {"model": pipelines[i2v], "data": "held", "eval_data": "held"}
    kit.train(steps=4, rank=4, alpha=10, lr=0.02, targets=targets, **usual)
    before, after = (
        kit.ddtrain.metrics()[0]["initial_eval_loss"],
        kit.ddtrain.metrics()[-1]["eval_loss"],
    )
    assert after < 0.995 * before
    pipeline = kit.load_pipeline(pipelines[i2v], i2v)
    pipeline.load_lora_weights("out")
    theirs = kit.held_out_loss(pipeline.transformer, kit.read_clips("held"))
    assert theirs == pytest.approx(after, rel=1e-5)
    kit.train(steps=1, lr=0, init_adapter="out", out="again", **usual)
    assert kit.distance(adapter("again"), adapter()) == 0


def as_kohya(name):
    module, _, kind = name.removesuffix(".weight").rpartition(".")
    kind = {"lora_A": "lora_down.weight", "lora_B": "lora_up.weight"}.get(kind, kind)
    return f"{module.replace('diffusion_model', 'lora_unet').replace('.', '_')}.{kind}"


def test_other_trainers_adapters_are_read():
    kit.train(steps=2, rank=4, alpha=8, targets="all")
    ours = adapter()
    save_file({as_kohya(name): each for name, each in ours.items()}, "kohya.safetensors")
    kit.train(steps=1, lr=0, init_adapter="kohya.safetensors", out="from-kohya")
    assert kit.distance(adapter("from-kohya"), ours) == 0

    bare = {name: each.bfloat16() for name, each in ours.items() if "alpha" not in name}
    save_file(bare, "bare.safetensors")
    kit.train(steps=1, lr=0, init_adapter="bare.safetensors", out="from-bare")
    assert adapter("from-bare")["diffusion_model.blocks.2.ffn.0.alpha"] == 4


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (
            "blocks.1.self_attn.v.alpha",
            torch.tensor(3.0),
            "v.lora_A.weight has an alpha of its own",
        ),
        ("blocks.0.self_attn.q.alpha", torch.tensor(-1.0), "q.alpha must be above 0"),
        ("blocks.2.self_attn.k.lora_A.weight", torch.ones(2, 64), "does not have the shape"),
        ("head.head.lora_A.weight", torch.ones(4, 64), "head.lora_A.weight is not supported"),
    ],
)
def test_an_adapter_that_we_would_compute_wrongly_is_refused(name, tensor, message):
    kit.train(steps=1, rank=4)
    save_file({**adapter(), f"diffusion_model.{name}": tensor}, "odd.safetensors")
    assert message in kit.train(init_adapter="odd.safetensors", out="next", status=1).stderr


def test_clips_of_mixed_sizes_give_the_same_run_on_any_number_of_ranks():
    options = {"steps": 5, "batch": 5, "rank": 4, "dropout": 0.1, "eval_data": "clips"}
    kit.train(**options)
    run_ranks(*[kit.command(out="three", **options)] * 3)
    assert column("tokens", "three") == column("tokens")
    assert column("loss", "three") == pytest.approx(column("loss"), rel=1e-4)
    assert kit.distance(adapter("three"), adapter()) < 2e-3


def test_a_preempted_run_resumes_to_the_same_adapter():
    kit.write_clips("small", [(1, 2, 2), (2, 2, 4), (1, 4, 2)])
    options = {"data": "small", "steps": 100, "batch": 1, "rank": 2}
    kit.train(out="whole", **options)
    with ranks(kit.command(**options)) as (rank,):
        rank.pass_step(3)
        rank.terminate()
        rank.finish(75)
    assert 3 <= saved_steps()[-1] < 100
    said = kit.train(shift=1, status=1, **options).stderr
    assert "was --timesteps logit-normal --shift 3 and is now" in said
    kit.train(**options)
    assert column("loss") == column("loss", "whole")
    assert kit.distance(adapter(), adapter("whole")) == 0

    save_file({"latents": torch.ones(16, 1, 2, 2)}, "small/video-0")
    assert "--data" in kit.train(status=1, **{**options, "steps": 101}).stderr


@pytest.mark.parametrize(
    ("file", "tensors", "message"),
    [
        ("video-2", {"latents": torch.ones(16, 1, 3, 4)}, "latents of 1 frames of 3 x 4"),
        ("video-2", {"latents": torch.ones(16, 0, 2, 2)}, "latents of 0 frames"),
        ("video-2", {"latents": torch.ones(16, 1025, 2, 2)}, "from 1 to 1024 each way"),
        ("video-2", {"latents": torch.ones(48, 1, 2, 2)}, "48 channels, and the model takes 16"),
        ("video-2", {"latents": torch.ones(16, 1, 2, 2).int()}, "no tensor 'latents'"),
        ("text-2", {"text": torch.ones(513, 32)}, "its text is 513 x 32"),
        ("text-2", {"text": torch.ones(5, 4096)}, "its text is 5 x 4096"),
        ("text-2", None, "cannot open clips/text-2"),
    ],
)
def test_a_clip_that_does_not_fit_is_named(file, tensors, message):
    Path("clips", file).unlink()
    if tensors:
        save_file(tensors, Path("clips", file))
    said = kit.train(status=1).stderr
    assert "clip 3 (2.mp4)" in said
    assert message in said


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("clips/prepared.json", {"version": 2}, "it needs a newer ddtrain"),
        ("clips/prepared.json", {"clips": []}, "lists no clips"),
        ("clips/prepared.json", {"clips": [7]}, "names no video file"),
        ("model/model_index.json", {"boundary_ratio": 0.9}, "is a Wan 2.2"),
        ("model/model_index.json", {"_class_name": "FluxPipeline"}, "is a FluxPipeline"),
        ("model/transformer/config.json", {"_class_name": "WanVACETransformer3DModel"}, "VACE"),
        ("model/transformer/config.json", {"patch_size": [1, 4, 4]}, "patch_size must be"),
        ("model/transformer/config.json", {"in_channels": 36}, "in_channels is 36"),
        ("model/transformer/config.json", {"pos_embed_seq_len": 514}, "pos_embed_seq_len"),
        ("model/transformer/config.json", {"cross_attn_norm": False}, "cross_attn_norm"),
        ("model/transformer/config.json", {"num_layers": 2}, "blocks.2."),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(file, changes, message):
    edit(file, **changes)
    assert message in kit.train(status=1).stderr


def test_mistaken_options_are_explained(pipelines):
    def said(**options):
        return kit.train(status=1, **options).stderr

    assert "ddprepare --model" in said(data="model")
    assert "prepared for text-to-video" in said(model=pipelines[True])
    assert "cannot adapt 'q_proj'" in said(targets="q_proj")
    assert "cannot adapt 'add_k_proj'" in said(targets="add_k_proj")
    assert "both add_k_proj and add_v_proj" in said(model=pipelines[True], targets="k_img")
    assert "are for language models" in said(seq_len=100)
    assert "are for video models" in said(model=kit.ddtrain.write_model(Path("llama")), shift=2)
    Path("llama/config.json").write_text('{"_class_name": "WanModel", "model_type": "t2v"}')
    assert "ends in -Diffusers" in said(model="llama")
    generating = run("ddtrain", "generate", "--model=model", "--prompt=hi", status=1)
    assert "not a language model" in generating.stderr


def test_bench_times_a_wan():
    bench = kit.ddtrain.command("bench", "--json", shape="wan-1.3b", layers=1, steps=1, batch=2)
    assert json.loads(run(*bench, "--video=5x32x48").stdout)["tokens"] == 2 * 2 * 2 * 3
    assert "4n + 1 frames" in run(*bench, "--video=4x32x48", status=1).stderr


def test_a_clip_past_the_limit_is_refused_before_it_is_read():
    kit.write_clips("huge", kit.SIZES[:1])
    size = 16 * 1024 * 2048 * 2048 * 2
    latents = {"dtype": "BF16", "shape": [16, 1024, 2048, 2048], "data_offsets": [0, size]}
    header = json.dumps({"latents": latents}).encode()
    with open("huge/video-0", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    assert "at most 1048576 in all" in kit.train(data="huge", status=1).stderr
