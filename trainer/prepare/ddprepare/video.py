"""Decoding a video into frames of a size and number that Wan can take."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from ddprepare import Unusable
from ddprepare.fit import FRAME_STEP, Fit, fitted_size

Pixels = NDArray[np.uint8]  # [..., height, width, RGB]


class Framer:
    """Turns frames upright and gives them square pixels, as a player would, and fits them."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: float, fit: Fit) -> None:
        self.turns = round(first.rotation / 90)
        self.height, self.width = self.upright(first.height, round(first.width * pixel_aspect))
        self.down, self.across, scale = fitted_size(self.height, self.width, fit)
        self.scaled = round(self.height * scale), round(self.width * scale)

    def upright(self, height: int, width: int) -> tuple[int, int]:
        return (width, height) if self.turns % 2 else (height, width)

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        height, width = self.upright(*self.scaled)
        scaled = frame.reformat(width, height, "rgb24", interpolation="BICUBIC").to_ndarray()
        top, left = (self.scaled[0] - self.down) // 2, (self.scaled[1] - self.across) // 2
        cropped = np.rot90(scaled, self.turns)[top : top + self.down, left : left + self.across]
        return cropped.astype(np.uint8)


def decoded(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise Unusable("it is damaged or cut short")
        yield from stream.decode(packet)


def paced(frames: Iterator[av.VideoFrame], own_fps: float, fps: float) -> Iterator[av.VideoFrame]:
    """For each tick of the new rate, the nearest frame."""
    ticks, start = 0, None
    for number, frame in enumerate(frames):
        time = number / own_fps if frame.time is None else frame.time
        start = time if start is None else start
        while ticks / fps < time - start + 0.5 / own_fps:
            ticks += 1
            yield frame


def read_stream(container: InputContainer, fit: Fit) -> tuple[Pixels, str]:
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream):
        raise Unusable("it has no video stream")
    frames = decoded(container, stream)
    if fit.fps:
        frames = paced(frames, float(stream.guessed_rate or fit.fps), fit.fps)
    if (first := next(frames, None)) is None:
        raise Unusable("it has no frames")
    framer = Framer(first, float(stream.sample_aspect_ratio or 1), fit)
    wanted = itertools.islice(itertools.chain([first], frames), fit.frames + 1)
    taken = [framer.pixels(frame) for frame in wanted]
    count = (len(taken) - 1) // FRAME_STEP * FRAME_STEP + 1
    had = f"over {fit.frames}" if len(taken) > fit.frames else len(taken)
    told = f"{count} frames, {framer.across} wide and {framer.down} high"
    if (len(taken), framer.height, framer.width) != (count, framer.down, framer.across):
        told += f" (fitted from {had} frames, {framer.width} by {framer.height})"
    return np.stack(taken[:count]), told


def read_video(path: Path, fit: Fit) -> tuple[Pixels, str]:
    """The frames, and words for what became of them. Later frames are never decoded."""
    try:
        # Given the file and not its name, FFmpeg sees no URL or number pattern in the name.
        with path.open("rb") as file, av.open(file, "r") as container:
            return read_stream(container, fit)
    except (av.FFmpegError, OSError) as problem:
        raise Unusable(f"it cannot be read: {problem.strerror}") from None
