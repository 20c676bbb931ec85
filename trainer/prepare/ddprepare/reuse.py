"""Taking latents from finetrainers' precomputed data.

Its files are numbered in an order that depends on shuffling and on the number of ranks, and hold
no names or captions. But latent-N.pt goes with condition-N.pt, which is a caption's embedding. So
we embed each caption as finetrainers does, and look for the one that agrees.
"""

import hashlib
import pickle
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ddprepare import Refusal, Unusable
from ddprepare.encoders import TEXT_ROWS, Model
from ddprepare.folder import Folder, Made, Task, file_name
from ddprepare.listing import Listing

PRINT_COLUMNS = 16  # of an embedding: enough to tell captions apart
FIRST_ROWS = 16  # rule out most captions, at a small part of the cost
TOLERANCE = 0.3  # for each token's row: more than rounding does, and less than another token


def take(path: Path, name: str, dimensions: int) -> Tensor:
    """Without its batch dimension, if it has one."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise Unusable(f"{path.name} holds more than tensors, and we run no pickled code") from None
    except (OSError, RuntimeError):
        raise Unusable(f"{path.name} is missing, or is not a whole PyTorch file") from None
    tensor = stored.get(name) if isinstance(stored, dict) else None
    if isinstance(tensor, Tensor) and tensor.ndim > dimensions and len(tensor) == 1:
        tensor = tensor[0]
    if not isinstance(tensor, Tensor) or tensor.ndim != dimensions:
        raise Unusable(f"{path.name} has no '{name}' as finetrainers writes it for this model")
    return tensor.float()


def take_latents(model: Model, path: Path, name: str) -> Tensor:
    """The file has the VAE's means and then its log-variances, neither normalised."""
    moments, mean = take(path, name, 4), model.mean.flatten()
    their_mean = take(path, "latents_mean", 1)
    if len(moments) != 2 * len(mean) or their_mean.shape != mean.shape:
        raise Unusable(f"its '{name}' are not the moments of this model's VAE")
    if not torch.allclose(their_mean, mean, atol=0.01):
        raise Unusable("it was made with another VAE")
    if moments.shape[2] % 2 or moments.shape[3] % 2:
        raise Unusable("its height and width were not multiples of 16 pixels")
    return model.normalise(moments[: len(mean)])


def convert(model: Model, path: Path) -> Made:
    tensors = {"latents": take_latents(model, path, "latents")}
    if model.takes_image:
        tensors["condition"] = take_latents(model, path, "latent_condition")
        # finetrainers stretches each pixel's colours before CLIP sees them, and inference does not.
        tensors["first_frame"] = model.decode_first_frame(tensors["latents"])
    return tensors, "reused"


def make_print(model: Model, caption: str) -> Made:
    rows = model.encode_tokens(caption, padded=True)[:, :PRINT_COLUMNS]
    return {
        "print": torch.nn.functional.pad(rows, (0, 0, 0, TEXT_ROWS - len(rows)))
    }, "for matching"


def caption_prints(model: Model, folder: Folder, listing: Listing) -> dict[str, Tensor]:
    tasks = {
        source.caption: Task(
            file_name("match", model.text_mark, source.caption),
            source.name,
            partial(make_print, model, source.caption),
        )
        for source in listing.sources
    }
    folder.fill("caption", tasks.values())
    done = {caption: task.file for caption, task in tasks.items() if folder.has(task.file)}
    return {caption: folder.read(file, "print").float() for caption, file in done.items()}


def worst_errors(prints: Tensor, theirs: Tensor) -> Tensor:
    sizes = prints.norm(dim=2)
    return torch.where(sizes > 0, (prints - theirs).norm(dim=2) / sizes, 0).amax(dim=1)


def caption_number(latent: Path, prints: Tensor) -> int:
    condition = latent.with_name(latent.name.replace("latent", "condition", 1))
    theirs = take(condition, "encoder_hidden_states", 2)[:, :PRINT_COLUMNS]
    if theirs.shape != prints.shape[1:]:
        raise Unusable(f"{condition.name} does not have {TEXT_ROWS} rows of this text encoder")
    (near,) = torch.where(worst_errors(prints[:, :FIRST_ROWS], theirs[:FIRST_ROWS]) <= TOLERANCE)
    errors = worst_errors(prints[near], theirs)
    if not (errors <= TOLERANCE).any():
        raise Unusable(
            "its caption is none of those in --data (for an id token, see --prefix; and "
            "remove_common_llm_caption_prefixes cuts words that --data must then lack)"
        )
    return int(near[errors.argmin()])


def reusable(model: Model, folder: Folder, listing: Listing, path: Path) -> dict[str, list[Task]]:
    """For each caption, the distinct latents that have it. Adds the rest to `listing.skipped`."""
    files = sorted([*path.glob("latent-*.pt"), *path.glob("*/latent-*.pt")])
    if not files:
        raise Refusal(f"{path} has none of finetrainers' latent-N.pt files")
    prints = caption_prints(model, folder, listing)
    captions, stacked = list(prints), torch.stack(list(prints.values()))
    found: dict[str, dict[str, Task]] = defaultdict(dict)
    for latent in files:
        try:
            caption = captions[caption_number(latent, stacked)]
            contents = hashlib.sha256(take_latents(model, latent, "latents").numpy().tobytes())
        except Unusable as problem:
            listing.skipped[latent.name] = str(problem)
            continue
        file = file_name("video", model.vae_mark, model.takes_image, contents.hexdigest())
        found[caption][file] = Task(file, latent.name, partial(convert, model, latent))
    return {caption: [tasks[file] for file in sorted(tasks)] for caption, tasks in found.items()}
