"""Turns photos into a method's input, by recorded steps wherever those can repeat the model's processor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.records.contents import Value
from ptekit.frontend.records.image_steps import Resize, ReverseChannels, Size, Step, sizes_through
from ptekit.frontend.records.preprocessing import Preprocessing
from ptekit.frontend.sources.inputs.images import read_image
from ptekit.frontend.sources.inputs.photos import read_photo
from ptekit.frontend.sources.models.hub_cards import transformers_processor
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.image_processors import at_size, match_processor
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks.images.processors import process, require_one_image
from ptekit.frontend.tasks.images.sizes import InputSize

# More would take memory and time, and would hardly change a range or a scale.
_MOST_CALIBRATION_PHOTOS = 256
_MOST_CALIBRATION_PIXELS = 2**26
_WIDE_PHOTO = (211, 457)


@dataclass(frozen=True)
class Feed:
    """How a photo becomes the input of a method."""

    preprocessing: Preprocessing
    size: InputSize
    channels: int
    # This returns the library's processor, which is needed only if the preprocessing has a refusal.
    processor: Callable[[], Any]

    @classmethod
    def of_processor(cls, processor: Any, source: TaskModel) -> Self:
        """Returns the feed that does what a processor does, at each size that it gives."""
        channels = getattr(source.config, "num_channels", 3)

        def size_by_processor(photo: Size) -> Size:
            inputs = process(processor, torch.zeros(channels, *photo, dtype=torch.uint8))
            require_one_image(processor, inputs)
            *_, height, width = inputs["pixel_values"].shape
            return height, width

        size = size_by_processor(_WIDE_PHOTO)
        if isinstance(processor, library_of("hf").TimmWrapperImageProcessor):
            match = transformers_processor(library_of("hf"), source.name, source.config, channels)
            assert match
        else:
            match = match_processor(processor, channels)
        preprocessing = match.preprocessing

        def size_by_steps(photo: Size) -> Size:
            return sizes_through(preprocessing.steps_to(size), photo)[-1]

        own_size = InputSize.of_processor(size_by_processor if preprocessing.refusal else size_by_steps)
        return cls(preprocessing, own_size, channels, lambda: processor).at(own_size)

    def at(self, size: InputSize) -> Self:
        """Returns the feed for an input of another size. A fixed one stretches what kept its proportions."""
        preprocessing = self.preprocessing
        if preprocessing.refusal:
            return replace(self, size=size)
        if self.size.side_range is None:
            return replace(
                self, preprocessing=at_size(preprocessing, size.usual, is_dynamic=False), size=size
            )
        steps: list[Step] = list(preprocessing.steps or ())
        first, *others = steps if steps and isinstance(steps[0], Resize) else [Resize(1, 1, "keep"), *steps]
        assert isinstance(first, Resize)
        if not all(isinstance(step, ReverseChannels) for step in others):
            refusal = "its processor pads photos, and not to one size"
            return replace(self, preprocessing=Preprocessing(refusal=refusal), size=size)
        if size.side_range:
            resize = replace(first, side_range=list(size.side_range))
        else:
            height, width = size.usual
            resize = replace(
                first, height=height, width=width, fit="stretch", longest=None, multiple=1, side_range=None
            )
        return replace(self, preprocessing=replace(preprocessing, steps=[resize, *others]), size=size)

    def read(self, photo: Path) -> torch.Tensor:
        if not self.preprocessing.refusal:
            declared = Value("float32", [1, self.channels, *self.size.largest], bool(self.size.side_range))
            return read_image(photo, self.preprocessing, declared).contiguous()
        image = process(self.processor(), read_photo(photo, self.channels).pixels)["pixel_values"].float()
        size = self.size.nearest(image.shape[-2:])
        if size != image.shape[-2:]:
            image = torch.nn.functional.interpolate(image, size, mode="bilinear", antialias=True)
        return image.contiguous()

    def calibration_calls(self, photos: Sequence[Path]) -> list[tuple[torch.Tensor]]:
        """Returns a call for each photo, or for an even spread of them if they are many."""
        if not photos:
            raise UsageError("the calibration has no photos")
        most = min(_MOST_CALIBRATION_PHOTOS, math.ceil(_MOST_CALIBRATION_PIXELS / math.prod(self.size.usual)))
        chosen = photos[:: math.ceil(len(photos) / most)]
        calls = []
        for number, photo in enumerate(chosen, start=1):
            announce(f"reading photo {number} of {len(chosen)}")
            calls.append((self.read(photo),))
        return calls
