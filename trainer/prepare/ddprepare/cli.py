"""Turns videos and captions into a folder for ddtrain, with a Wan model's own encoders.

  ddprepare --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data videos --out prepared
  ddlaunch -H hosts ddprepare --model WAN_DIR --data clips.csv --out prepared

Running the same command again resumes, and encodes only what is new or changed.
"""

import argparse
import io
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ddprepare import Refusal
from ddprepare.listing import read_listing
from ddprepare.video import FRAME_STEP, MAX_FRAMES, MAX_SIDE, PIXEL_STEP, Fit

EXIT_INTERRUPTED = 130


def whole(least: int, most: int, step: int = 1) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) not in range(least, most + 1, step):
            raise argparse.ArgumentTypeError(
                f"{text} is not one of {least}, {least + step}, {least + 2 * step}, ... {most}"
            )
        return int(text)

    return number


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return float(text)


def path(text: str) -> Path:
    return Path(text).expanduser()


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ddprepare", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, side = parser.add_argument, whole(PIXEL_STEP, MAX_SIDE, PIXEL_STEP)
    add("--model", required=True, help="a diffusers folder, or a name in the Hugging Face cache")
    add("--data", required=True, type=path, help="a folder of videos, or a CSV or JSON Lines list")
    add("--out", required=True, type=path, help="the folder for ddtrain's --data")
    add("--video-field", metavar="NAME", help="the list's column of paths")
    add("--caption-field", metavar="NAME", help="its column of captions")
    add("--prefix", default="", metavar="TEXT", help="goes before every caption")
    add("--frames", type=whole(1, MAX_FRAMES, FRAME_STEP), default=81, help="at most (default: 81)")
    add("--fps", type=rate, help="take frames at this rate (default: every frame)")
    add(
        "--max-pixels",
        type=whole(PIXEL_STEP**2, MAX_SIDE**2),
        default=480 * 832,
        metavar="N",
        help="shrink larger frames to this area (default: 399360, which is 480 x 832)",
    )
    add("--height", type=side, help="with --width: scale and crop every clip to this size instead")
    add("--width", type=side)
    add("--reuse", type=path, metavar="DIR", help="take latents from finetrainers' .pt files")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    args = parser.parse_args(words)
    if (args.height is None) != (args.width is None):
        parser.error("--height and --width go together")
    return args


def main(words: Sequence[str] | None = None) -> int:
    args = parse(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may hold any bytes
        sys.stdout.reconfigure(errors="backslashreplace")
    size = (args.height, args.width) if args.height else None
    fit = Fit(frames=args.frames, fps=args.fps, max_pixels=args.max_pixels, size=size)
    try:
        listing = read_listing(args.data, args.video_field, args.caption_field, args.prefix)
        # PyTorch takes seconds to import, so mistakes in the above are told first.
        from ddprepare.encoders import Model
        from ddprepare.prepare import prepare

        prepare(Model(args.model, args.device), listing, fit, args.out, args.reuse)
    except (Refusal, OSError) as problem:
        print(f"ddprepare: {problem}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("ddprepare: stopped; the same command resumes", file=sys.stderr)
        return EXIT_INTERRUPTED
    return 0
