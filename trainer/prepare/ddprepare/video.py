"""Decoding a video into frames of a size and number that Wan can take."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from numpy.typing import NDArray

from ddprepare import Unusable
from ddprepare.fit import FRAME_STEP, Fit, check_tokens, fitted_size

Pixels = NDArray[np.uint8]  # [..., height, width, RGB]


HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
SCALER = VideoReformatter()  # kept, since its tables for HDR take seconds to make


def is_mirrored(frame: av.VideoFrame) -> bool:
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return False
    a, b, _, c, d = np.frombuffer(stored, np.int32)[:5].tolist()
    return bool(a * d < b * c)


class Framer:
    """Makes frames upright, square-pixelled and SDR, as a player would, and fits them."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: float, fit: Fit) -> None:
        self.turns, self.is_mirrored = round(first.rotation / 90), is_mirrored(first)
        self.height, self.width = self.upright(first.height, round(first.width * pixel_aspect))
        self.down, self.across, scale = fitted_size(self.height, self.width, fit)
        self.scaled = round(self.height * scale), round(self.width * scale)

    def upright(self, height: int, width: int) -> tuple[int, int]:
        return (width, height) if self.turns % 2 else (height, width)

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        height, width = self.upright(*self.scaled)
        is_hdr = frame.color_trc in HDR_TRANSFERS
        scaled = SCALER.reformat(
            frame,
            width,
            height,
            "rgb24",
            interpolation="BICUBIC",
            dst_color_trc=ColorTrc.BT709 if is_hdr else None,
            dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
        ).to_ndarray()
        shown = np.rot90(scaled[::-1] if self.is_mirrored else scaled, self.turns)
        top, left = (self.scaled[0] - self.down) // 2, (self.scaled[1] - self.across) // 2
        return shown[top : top + self.down, left : left + self.across].astype(np.uint8)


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
    stream.thread_type = "AUTO"
    frames = decoded(container, stream)
    if fit.fps:
        frames = paced(frames, float(stream.guessed_rate or fit.fps), fit.fps)
    if (first := next(frames, None)) is None:
        raise Unusable("it has no frames")
    framer = Framer(first, float(stream.sample_aspect_ratio or 1), fit)
    wanted = itertools.islice(itertools.chain([first], frames), fit.frames + 1)
    taken: list[Pixels] = []
    for frame in wanted:
        check_tokens(len(taken) + 1, framer.down, framer.across)
        taken.append(framer.pixels(frame))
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
        # Allowed no protocol, it follows no playlist that poses as a video.
        with (
            path.open("rb") as file,
            av.open(
                file,
                "r",
                container_options={"protocol_whitelist": "none"},
                metadata_errors="ignore",
            ) as container,
        ):
            return read_stream(container, fit)
    except (av.FFmpegError, OSError) as problem:
        raise Unusable(f"it cannot be read: {problem.strerror}") from None
