"""Learns how a processor shows a photo to its model, and so what the vision encoder must take.

Some processors bring every photo to one size, or cut it into tiles of one size. The encoder then takes one
tile, and the model sees what it does in transformers. Others keep a photo's proportions. An encoder has one
size, so the user must then choose the size to which photos are stretched.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.records.image_steps import Size
from ptekit.frontend.sources.inputs.natural import write_photo
from ptekit.frontend.sources.inputs.photos import read_photo
from ptekit.frontend.tasks.vision_language.prompts import DESCRIBE, Prompter, View, asking, process
from ptekit.frontend.tasks.vision_language.recording import Recorder

_USUAL_PHOTO = (480, 640)
# Small, tall, wide and large photos reveal a size or a number of tiles that follows the photo.
_PROBES = (_USUAL_PHOTO, (67, 61), (457, 301), (211, 1103), (1500, 1500), (1500, 2000))


@dataclass(frozen=True)
class Viewing:
    prompter: Prompter
    # The size of a photo that takes few tiles, and more than one if any does.
    checked_size: Size
    # The most tokens that a photo takes with a short prompt, and the most images that it is cut into.
    most_tokens: int
    most_tiles: int = 1

    @property
    def whole_photo(self) -> Prompter:
        """The prompter that makes one image of any photo."""
        return replace(self.prompter, stretches=True)


def find_viewing(processor: Any, token: int, image_size: Sequence[int] | None) -> Viewing:
    """Probes a processor. `image_size` is the size that the user chose, if any."""
    tiles = {size: _tiles_of(processor, token, size) for size in _PROBES}
    shapes = {found and (found.size, found.tokens_each) for found in tiles.values()}
    usual = tiles[_USUAL_PHOTO]
    if usual is None or len(shapes) > 1:
        return _stretching(processor, _chosen_view(processor, token, image_size))

    view = View(*usual.size, token, settings={"do_resize": False})
    if image_size is None:
        counts = {size: found.count for size, found in tiles.items() if found}
        most_tokens = max(found.prompt_length for found in tiles.values() if found)
        checked_size = min(counts, key=lambda size: (counts[size] == 1, counts[size]))
        return Viewing(
            Prompter(processor, view, stretches=False), checked_size, most_tokens, max(counts.values())
        )
    if tuple(image_size) != view.size:
        raise UsageError(
            f"the model sees images of {view.height}x{view.width} alone: give that size, or none"
        )
    return _stretching(processor, view)


def _stretching(processor: Any, view: View) -> Viewing:
    prompter = Prompter(processor, view, stretches=True)
    return Viewing(prompter, view.size, len(prompter.prompt(asking(DESCRIBE), _grey(view.size)).tokens))


@cache
def sample_photo(size: Size) -> torch.Tensor:
    """Returns a synthetic photo as bytes, by channel, row and column."""
    with tempfile.TemporaryDirectory() as folder:
        return read_photo(write_photo(Path(folder, "photo.png"), size), channels=3).pixels.contiguous()


@dataclass(frozen=True)
class _Tiles:
    size: Size
    count: int
    tokens_each: float
    prompt_length: int


def _tiles_of(processor: Any, token: int, size: Size) -> _Tiles | None:
    """Describes the images that a processor makes of a photo, or returns None if it makes other tensors."""
    inputs = process(processor, asking(DESCRIBE), _grey(size))
    tokens = int((inputs["input_ids"] == token).sum())
    require(tokens > 0, "its processor puts no image token into the prompt")
    pixels = inputs.get("pixel_values")
    if not torch.is_tensor(pixels) or pixels.dim() < 4 or pixels.shape[-3] != 3:
        return None
    count = pixels.shape[:-3].numel()
    return _Tiles((pixels.shape[-2], pixels.shape[-1]), count, tokens / count, inputs["input_ids"].shape[1])


def _chosen_view(processor: Any, token: int, image_size: Sequence[int] | None) -> View:
    """Returns the view of the user's size, or refuses with a size that the processor takes as it is."""
    size = (image_size[0], image_size[1]) if image_size else _USUAL_PHOTO
    resampled = _resampled_size(processor, size)
    if image_size and resampled is None:
        return View(*size, token)
    if resampled and _resampled_size(processor, resampled):
        raise Refusal("its processor resamples a photo of any size, which the vision encoder cannot do")
    height, width = resampled or size
    if image_size:
        raise UsageError(
            f"the model's processor would resize a photo of {size[0]}x{size[1]} again: "
            f"give an image size that it keeps, such as {height}x{width}"
        )
    raise UsageError(
        "the number of the model's image tokens follows a photo's size, and a vision encoder has one size: "
        f"choose the size to which photos are stretched, as in --image-size {height}x{width}"
    )


def _resampled_size(processor: Any, size: Size) -> Size | None:
    """Returns the least size to which a processor resamples a photo of this one, if it does."""
    photo = _grey(size)
    recorder = Recorder(torch.nn.Module(), photo)
    with recorder.recording():
        process(processor, asking(DESCRIBE), photo)
    return min(recorder.resampled_sizes, default=None)


def _grey(size: Size) -> torch.Tensor:
    return torch.full((3, *size), 100, dtype=torch.uint8)
