"""ddprepare beside a plain script that encodes the same clips with diffusers' pipeline, on the CPU.
The VAE has Wan 2.1's shape and the text encoder is small; all weights are random. Much smaller
frames would miss oneDNN, which PyTorch uses for any real clip.

    python tests/bench/prepare_speed.py [CLIPS...]
"""

import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file
from timing import report, seconds

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from wan import kit  # noqa: E402

PEER = """
import sys, av, numpy, torch
from pathlib import Path
from diffusers import WanPipeline
from safetensors.torch import save_file
types = {"text_encoder": torch.bfloat16, "default": torch.float32}
pipeline = WanPipeline.from_pretrained(sys.argv[1], transformer=None, dtype=types)
config = pipeline.vae.config
mean, deviation = torch.tensor([config.latents_mean, config.latents_std]).view(2, -1, 1, 1, 1)
torch.set_grad_enabled(False)
for path in Path(sys.argv[2]).glob("*.mp4"):
    caption = path.with_suffix(".txt").read_text()
    text = pipeline.encode_prompt(caption, None, False, max_sequence_length=512)[0][0]
    with av.open(path) as video:
        frames = numpy.stack([frame.to_ndarray(format="rgb24", interpolation="BICUBIC")
                              for frame in video.decode(video=0)])
    pixels = torch.from_numpy(frames).permute(3, 0, 1, 2)[None].contiguous() / 127.5 - 1
    latents = (pipeline.vae.encode(pixels).latent_dist.mode()[0] - mean) / deviation
    save_file({"text": text, "latents": latents.contiguous()}, path.with_suffix(".safetensors"))
"""


def compare(model, videos, count):
    for number in range(count):
        kit.write_video(videos / f"{number}.mp4", kit.pattern(5, 128, 128, number))
        (videos / f"{number}.txt").write_text(f"Stripes that move, in colours {'!' * number}")
    out = videos.with_suffix(".out")
    options = [f"--model={model}", f"--data={videos}", f"--out={out}", "--device=cpu"]
    ours = seconds(["ddprepare", *options])
    theirs = seconds([sys.executable, "-c", PEER, model, videos])
    for clip in kit.read_clips(out):
        expected = load_file((videos / clip["name"]).with_suffix(".safetensors"))["latents"]
        assert (clip["latents"] - expected).norm() < 1e-4 * expected.norm()
    report(f"ddprepare, {count} × 5 frames of 128×128", ours, "diffusers", theirs, "s")


def main(counts):
    with tempfile.TemporaryDirectory() as scratch:
        model = kit.write_pipeline(Path(scratch, "model"))
        kit.AutoencoderKLWan().save_pretrained(model / "vae")
        for count in counts:
            compare(model, Path(scratch, str(count)), count)


if __name__ == "__main__":
    main([*map(int, sys.argv[1:])] or [1, 10])
