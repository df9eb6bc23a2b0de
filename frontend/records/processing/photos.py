"""The steps before and after those that resize a photo, which are in `records/image_steps.py`."""

from collections.abc import Sequence
from dataclasses import dataclass

from ptekit.frontend.records.processing.step import Step


@dataclass(frozen=True)
class DecodePhoto(Step, name="decode_photo"):
    """Decodes a photo to levels from 0 to 255, in RGB if there are 3 `channels`, or else in grey.

    It is turned upright by its EXIF orientation, and laid over white where it is transparent.
    """

    channels: int


@dataclass(frozen=True)
class Normalize(Step, name="normalize"):
    """Computes `(level / 255 - mean) / std`, with each channel's own mean and std."""

    mean: Sequence[float]
    std: Sequence[float]


@dataclass(frozen=True)
class PhotoInput(Step, name="photo_input"):
    """Gives the pixels to an input of a method, in its dtype, ordered by channel, then row, then column."""

    method: str
    input: str


@dataclass(frozen=True)
class UnknownPhotoSteps(Step, name="unknown_photo_steps"):
    """Stands for steps that ptekit cannot state, for this `reason`. Port the model's own image processor."""

    reason: str


@dataclass(frozen=True)
class ReadyDetections(Step, name="ready_detections"):
    """Reads a detection from each row of three outputs, the best first. A row whose class is -1 is empty.

    A box is its left, top, right and bottom edges in the input's pixels. Undo the resize to get the photo's.
    """

    boxes: str = "boxes"
    scores: str = "scores"
    classes: str = "labels"
