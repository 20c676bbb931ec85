"""From video files to a pipeline with a new adapter, on two hosts under ddlaunch."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import run
from numerics.kit import metrics
from wan import kit

SIZES = [(9, 32, 48), (5, 48, 32), (14, 36, 50), (1, 32, 32), (5, 16, 80), (9, 32, 32)]


def install_ddprepare(folder):
    shutil.copytree(Path(os.environ["DD_SOURCE"], "trainer/prepare"), "source")
    flags = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder]
    run(sys.executable, "-m", "pip", "install", *flags, "./source")
    return ["--env", f"PYTHONPATH={folder}", folder / "bin/ddprepare"]


def generate(pipeline):
    size = {"height": 32, "width": 32, "num_frames": 5}
    latents = kit.normals(1, 16 * 2 * 4 * 4).view(1, 16, 2, 4, 4).float()
    return pipeline(
        "Stripes", latents=latents, num_inference_steps=2, guidance_scale=1, **size
    ).frames


def test_videos_to_an_adapter_that_diffusers_loads(cluster, pipelines):
    work = cluster.workdir
    shutil.copytree(pipelines[False], work / "model")
    for number, size in enumerate(SIZES):
        kit.write_video(work / f"videos/{number}.mp4", kit.pattern(*size, seed=number))
        (work / f"videos/{number}.txt").write_text("Stripes " + "abcdef"[number])
    (work / "videos/broken.mp4").write_text("not a video")
    (work / "videos/broken.txt").write_text("Nothing")
    launch = ["ddlaunch", "-w", "node[1-2]", "--nproc-per-node", "1"]

    ddprepare = install_ddprepare(work / "installed")
    prepared = cluster.run(*launch, *ddprepare, "--model=model", "--data=videos", "--out=clips")
    assert "left out broken.mp4: it cannot be read" in prepared.stderr
    encoded = re.findall(r" (\d)\.mp4: \d+ frames", prepared.stdout)
    assert sorted(encoded) == list("012345")  # each by one rank

    options = {"steps": 30, "batch": 4, "rank": 8, "alpha": 16, "lr": 0.01, "eval_data": "clips"}
    assert "on 2 ranks" in cluster.run(*launch, *kit.command(**options)).stderr
    lines = metrics(work / "out")
    before, after = lines[0]["initial_eval_loss"], lines[-1]["eval_loss"]
    print(f"loss at fixed noise: {before:.4f} before, {after:.4f} after")
    assert after < 0.8 * before

    pipeline, clips = kit.load_pipeline(work / "model"), kit.read_clips(work / "clips")
    plain = generate(pipeline)
    assert kit.held_out_loss(pipeline.transformer, clips) == pytest.approx(before, rel=1e-5)
    pipeline.load_lora_weights(work / "out")
    assert kit.held_out_loss(pipeline.transformer, clips) == pytest.approx(after, rel=1e-5)
    assert np.abs(generate(pipeline) - plain).max() > 0.01
