"""Tiny Wans made by diffusers, clips for them, and the objective as docs/video.md defines it."""

import json
import math
import shutil
import string
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from diffusers import (
    AutoencoderKLWan,
    FlowMatchEulerDiscreteScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
)
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import (
    CLIPImageProcessor,
    CLIPVisionConfig,
    CLIPVisionModel,
    T5Tokenizer,
    UMT5Config,
    UMT5EncoderModel,
)

from numerics import kit as ddtrain

ADAPTER = "pytorch_lora_weights.safetensors"
TEXT_DIM, IMAGE_DIM = 32, 24
TINY = {
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "ffn_dim": 80,
    "num_layers": 3,
    "text_dim": TEXT_DIM,
}
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj"]
EVERYTHING = [*ATTENTION, "ffn.net.0.proj", "ffn.net.2"]
SIZES = [(3, 6, 10), (1, 8, 4), (2, 2, 14)]  # latent frames, height and width
STREAM_STEPS, STREAM_EVALUATION = 1, 2

torch.set_num_threads(1)


def make_transformer(i2v=False, **changes):
    """With norms that are not all ones, so that a mixed-up norm shows."""
    torch.manual_seed(0)
    config = {**TINY, **changes}
    if i2v:
        dim = config["num_attention_heads"] * config["attention_head_dim"]
        config = {"in_channels": 36, "image_dim": IMAGE_DIM, "added_kv_proj_dim": dim, **config}
    model = WanTransformer3DModel(**config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight += 0.3 * torch.randn_like(weight)
    return model


def write_pipeline(folder, i2v=False):
    transformer = make_transformer(i2v)
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.punctuation]
    text = {"d_model": TEXT_DIM, "d_kv": 8, "d_ff": 40, "num_layers": 1, "num_heads": 2}
    parts = {
        "transformer": transformer,
        "tokenizer": T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        "text_encoder": UMT5EncoderModel(UMT5Config(vocab_size=len(pieces), **text)),
        "vae": AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        "scheduler": FlowMatchEulerDiscreteScheduler(shift=3),
    }
    if i2v:
        image = {"hidden_size": IMAGE_DIM, "intermediate_size": 16, "num_attention_heads": 2}
        parts["image_encoder"] = CLIPVisionModel(
            CLIPVisionConfig(num_hidden_layers=2, image_size=24, patch_size=8, **image)
        )
        parts["image_processor"] = CLIPImageProcessor(size=24, crop_size=24)
    (WanImageToVideoPipeline if i2v else WanPipeline)(**parts).save_pretrained(folder)
    return folder


def load_pipeline(folder, i2v=False):
    """With each part in the type that ddprepare uses."""
    kind = WanImageToVideoPipeline if i2v else WanPipeline
    types = {"text_encoder": torch.bfloat16, "default": torch.float32}
    pipeline = kind.from_pretrained(folder, dtype=types)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def pattern(frames, height, width, seed=0):
    """Stripes that move, in colours that depend on the seed."""
    time, down, across = np.ogrid[:frames, :height, :width]
    waves = [
        np.sin(across / 5 + down / (3 + colour) + time / 2 + seed * colour) for colour in range(3)
    ]
    return (127 + 120 * np.stack(waves, -1)).astype(np.uint8)


def write_video(path, pixels, fps=16, pixel_aspect=None, rotation=0, **options):
    """Lossless in .mkv, and H.264 otherwise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lossless = path.suffix == ".mkv"
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("ffv1" if lossless else "libx264", rate=fps)
        stream.height, stream.width = pixels.shape[1:3]
        stream.pix_fmt = "bgr0" if lossless else "yuv420p"
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in pixels:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def write_clips(folder, sizes=SIZES, i2v=False, text_dim=TEXT_DIM, seed=0):
    """Random clips in the prepared format, written without ddprepare."""
    torch.manual_seed(seed)
    folder = Path(folder)
    folder.mkdir()
    entries = []
    for number, size in enumerate(sizes):
        files = {
            "video": {"latents": torch.randn(16, *size)},
            "text": {"text": torch.randn(512 if number == 1 else 9 + number, text_dim).bfloat16()},
        }
        if i2v:
            files["video"]["condition"] = torch.randn(16, *size)
            files["image"] = {"image": torch.randn(10 + number, IMAGE_DIM) + 1}
        for kind, tensors in files.items():
            save_file(tensors, folder / f"{kind}-{number}")
        entries.append({"name": f"{number}.mp4", **{kind: f"{kind}-{number}" for kind in files}})
    index = {"format": "ddprepare", "version": 1, "clips": entries}
    (folder / "prepared.json").write_text(json.dumps(index))


def read_index(folder):
    return json.loads(Path(folder, "prepared.json").read_text())


def read_clips(folder):
    clips = read_index(folder)["clips"]
    for clip in clips:
        for file in [clip.pop(kind) for kind in ("video", "text", "image") if kind in clip]:
            clip |= load_file(Path(folder, file))
    return clips


def draw(key, counter):
    with np.errstate(over="ignore"):
        z = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return z ^ z >> np.uint64(31)


def normals(key, count):
    bits = draw(key, np.arange(count // 2))
    radius = np.sqrt(-2 * np.log(((bits >> 40) + 1) / 2**24))
    angle = 2 * math.pi * (bits & 0xFFFFFF) / 2**24
    return torch.tensor(np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1)).flatten()


def step_key(step, seed=0):
    return draw(draw(seed, STREAM_STEPS), step - 1)


def clip_loss(model, clip, key, timesteps="logit-normal", shift=3):
    level = int(draw(key, 0) >> 40) / 2**24
    if timesteps == "logit-normal":
        level = normals(key, 2)[0].sigmoid().item()
    level = shift * level / (1 + (shift - 1) * level)
    clean = clip["latents"]
    noise = normals(draw(key, 1), clean.numel()).view_as(clean).float()
    inputs, image = (1 - level) * clean + level * noise, None
    dtype = model.proj_out.weight.dtype
    if model.config.image_dim:
        mask = torch.zeros_like(clean[:4])
        mask[:, 0] = 1
        inputs, image = torch.cat([inputs, mask, clip["condition"]]), clip["image"][None].to(dtype)
    text = torch.nn.functional.pad(clip["text"], (0, 0, 0, 512 - len(clip["text"])))
    time = torch.tensor([1000 * level])
    predicted = model(inputs[None].to(dtype), time, text[None].to(dtype), image).sample[0]
    return (predicted.float() - (noise - clean)).square().mean()


def mean_loss(model, clips, key, **objective):
    losses = [clip_loss(model, clip, draw(key, at), **objective) for at, clip in enumerate(clips)]
    return sum(losses) / len(losses)


def held_out_loss(model, clips):
    with torch.no_grad():
        return mean_loss(model, clips, draw(0, STREAM_EVALUATION)).item()


def adapter_weights(model):
    named = model.named_parameters()
    return {name.replace(".default", ""): weight for name, weight in named if "lora_" in name}


def add_adapter(model, folder, targets=ATTENTION, rank=4, alpha=6):
    """With a random B, since A has no gradient while B is zero. Saved as diffusers saves one."""
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, init_lora_weights=False)
    model.add_adapter(config)
    with torch.no_grad():
        for name, weight in adapter_weights(model).items():
            weight *= 0.3 if "lora_B" in name else 1
    WanPipeline.save_lora_weights(
        folder, adapter_weights(model), transformer_lora_adapter_metadata=config.to_dict()
    )


def command(**options):
    return ddtrain.command(**{"data": "clips", "batch": 3, **options})


def train(**options):
    return ddtrain.train(**{"data": "clips", "batch": 3, **options})


def first_gradients(**options):
    """The loss, and the gradient that AdamW's mean holds a tenth of after one step."""
    shutil.rmtree("out", ignore_errors=True)
    said = train(steps=1, clip=0, **options).stderr
    data = ddtrain.checkpoints()[0].read_bytes()
    header = json.loads(data[16 : 16 + struct.unpack_from("<I", data, 12)[0]])
    count = header["parameters"]
    means = torch.tensor(np.frombuffer(data[-16 - 8 * count : -16 - 4 * count], "<f4"))
    parts = means.split([rows * columns for *_, rows, columns in header["tensors"]])
    gradients = {
        f"{module}.lora_{half}.weight": 10 * part.view(rows, columns)
        for (module, half, rows, columns), part in zip(header["tensors"], parts, strict=True)
    }
    return ddtrain.column("loss")[0], gradients, said


def their_gradients(model, clips, **objective):
    model.zero_grad()
    loss = mean_loss(model, clips, step_key(1), **objective)
    loss.backward()
    return loss.item(), {name: each.grad.float() for name, each in adapter_weights(model).items()}


def in_bf16(model):
    """As from_pretrained casts it, with the adapter left in f32 as PEFT leaves it."""
    for name, weight in model.named_parameters():
        if not any(word in name for word in ["lora_", *model._keep_in_fp32_modules]):
            weight.data = weight.data.bfloat16()
    return model


def distance(ours, theirs):
    """The largest relative difference of a tensor."""
    assert ours.keys() == theirs.keys()
    return max(((ours[k] - theirs[k]).norm() / theirs[k].norm()).item() for k in ours)
