"""The stages, one for each encoder: captions, videos, and for image-to-video their first frames."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from ddprepare import Refusal
from ddprepare.encoders import TEXT_ROWS, Model
from ddprepare.fit import Fit
from ddprepare.folder import Folder, Made, Task, file_name, say
from ddprepare.listing import Listing, Source
from ddprepare.reuse import reusable
from ddprepare.video import read_video


@dataclass(frozen=True)
class Clip:
    caption: str
    video: Task


def make_text(model: Model, caption: str) -> Made:
    text = model.encode_caption(caption)
    cut = ", the most that the model reads" if len(text) == TEXT_ROWS else ""
    return {"text": text}, f"{len(text)} tokens{cut}"


def make_video(model: Model, source: Source, fit: Fit) -> Made:
    frames, told = read_video(source.path, fit)
    try:
        tensors = {"latents": model.encode_frames(frames)}
        if model.takes_image:
            tensors["condition"] = model.encode_frames(frames, first_alone=True)
            tensors["first_frame"] = torch.from_numpy(frames[0])
    except torch.OutOfMemoryError:
        raise Refusal(f"{source.name}, {told}, does not fit the GPU: lower --max-pixels") from None
    return tensors, told


def make_image(model: Model, folder: Folder, video: str) -> Made:
    image = model.encode_image(folder.read(video, "first_frame"))
    return {"image": image}, f"{len(image)} tokens"


def text_task(model: Model, clip: Clip) -> Task:
    file = file_name("text", model.text_mark, clip.caption)
    return Task(file, clip.video.name, partial(make_text, model, clip.caption))


def video_task(model: Model, source: Source, fit: Fit) -> Task:
    try:
        status = source.path.stat()
        state = status.st_size, status.st_mtime_ns
    except OSError:  # reading it will say why
        state = 0, 0
    file = file_name("video", model.vae_mark, model.takes_image, fit, source.name, state)
    return Task(file, source.name, partial(make_video, model, source, fit))


def image_task(model: Model, folder: Folder, clip: Clip) -> Task:
    file = file_name("image", model.image_mark, clip.video.file)
    return Task(file, clip.video.name, partial(make_image, model, folder, clip.video.file))


def plan_clips(
    model: Model, listing: Listing, fit: Fit, reused: dict[str, list[Task]]
) -> list[Clip]:
    """Videos that share a caption cannot be told apart, so all of them are reused or none is."""
    videos = Counter(source.caption for source in set(listing.sources))
    whole = {caption: tasks for caption, tasks in reused.items() if len(tasks) >= videos[caption]}
    clips = []
    for source in listing.sources:
        if source.caption not in whole:
            clips.append(Clip(source.caption, video_task(model, source, fit)))
        elif videos.pop(source.caption, None):
            clips += [Clip(source.caption, task) for task in whole[source.caption]]
    return clips


def finish(model: Model, folder: Folder, clips: list[Clip], skipped: dict[str, str]) -> None:
    entries = []
    for clip in clips:
        files = {"video": clip.video.file, "text": text_task(model, clip).file}
        if model.takes_image:
            files["image"] = image_task(model, folder, clip).file
        if missing := [file for file in files.values() if file in folder.failures]:
            skipped[clip.video.name] = folder.failures[missing[0]]
        else:
            entries.append({"name": clip.video.name, "caption": clip.caption, **files})
    if folder.rank == 0:
        for name, why in skipped.items():
            say(f"left out {name}: {why}")
    if not entries:
        raise Refusal("no clip could be prepared")
    folder.write_index(entries, skipped)
    if folder.rank == 0:
        say(f"{folder.path} is ready for ddtrain: {len(entries)} kept, {len(skipped)} left out")


@torch.inference_mode()
def encode(
    model: Model, folder: Folder, listing: Listing, fit: Fit, reuse: Path | None
) -> list[Clip]:
    reused = reusable(model, folder, listing, reuse) if reuse else {}
    clips = plan_clips(model, listing, fit, reused)
    folder.fill("caption", (text_task(model, clip) for clip in clips))
    folder.fill("video", (clip.video for clip in clips))
    if model.takes_image:
        readable = (clip for clip in clips if clip.video.file not in folder.failures)
        folder.fill("first frame", (image_task(model, folder, clip) for clip in readable))
    return clips


def prepare(model: Model, listing: Listing, fit: Fit, out: Path, reuse: Path | None) -> None:
    folder = Folder(out)
    try:
        clips = encode(model, folder, listing, fit, reuse)
    except torch.OutOfMemoryError:
        raise Refusal("an encoder does not fit the GPU: use --device cpu") from None
    finish(model, folder, clips, listing.skipped)
