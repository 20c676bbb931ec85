"""The sizes of clip that Wan can take."""

import math
from dataclasses import dataclass

from ddprepare import Unusable

FRAME_STEP = 4  # the first frame is a latent of its own, and then each four are
PIXEL_STEP = 16  # a token is 2 x 2 latents, each of 8 x 8 pixels
MAX_FRAMES = 1023 * FRAME_STEP + 1  # the model has 1024 positions each way
MAX_SIDE = 1024 * PIXEL_STEP
MAX_TOKENS = 1 << 20  # of a clip, in ddtrain


@dataclass(frozen=True)
class Fit:
    frames: int
    fps: float | None
    max_pixels: int
    size: tuple[int, int] | None  # height and width


def check_tokens(frames: int, height: int, width: int) -> None:
    if ((frames - 1) // FRAME_STEP + 1) * height * width // PIXEL_STEP**2 > MAX_TOKENS:
        raise Unusable(f"it is over the limit of {MAX_TOKENS} tokens: lower --frames or the size")


def fitted_size(height: int, width: int, fit: Fit) -> tuple[int, int, float]:
    """The size to crop to, and the scale that comes before."""
    if fit.size:
        return *fit.size, max(fit.size[0] / height, fit.size[1] / width)
    shrink = min(1, math.sqrt(fit.max_pixels / (height * width)))
    down, across = (
        int(side * shrink + 1e-6) // PIXEL_STEP * PIXEL_STEP for side in (height, width)
    )
    if min(down, across) == 0 or max(down, across) > MAX_SIDE:
        raise Unusable(
            f"{width} wide and {height} high cannot be fitted: sides must come to "
            f"{PIXEL_STEP} to {MAX_SIDE} pixels"
        )
    return down, across, 1 if shrink == 1 else max(down / height, across / width)
