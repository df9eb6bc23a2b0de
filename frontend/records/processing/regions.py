"""Steps from a vision model's outputs to boxes, masks and depths on the photo."""

from dataclasses import dataclass
from typing import Literal

from ptekit.frontend.records.processing.step import Step


@dataclass(frozen=True)
class Boxes(Step, name="boxes"):
    """Turns an output's boxes and the scores so far, one row a box, into detections.

    `no_object_class` is a column of the scores to drop first. If `top_k` is null, each box gets its best
    class. Otherwise the `top_k` best of all pairs of a box and a class are taken. Those that score above
    `threshold` are kept. `format` gives a box's four numbers. They are fractions of the width and height of
    the `photo`, or of the `input` with its padding, or else they are the `input_pixels`.
    """

    output: str = "boxes"
    format: Literal["cxcywh", "xyxy"] = "cxcywh"
    relative_to: Literal["photo", "input", "input_pixels"] = "photo"
    no_object_class: int | None = None
    top_k: int | None = None
    threshold: float = 0.5


@dataclass(frozen=True)
class ResizeToPhoto(Step, name="resize_to_photo"):
    """Resizes an output's last two axes to the photo's size, as PyTorch's `interpolate` does."""

    output: str
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    align_corners: bool = False


@dataclass(frozen=True)
class SemanticMasks(Step, name="semantic_masks"):
    """Gives each pixel the class whose score is highest along `axis`. A class's pixels are its mask."""

    axis: int = 1


@dataclass(frozen=True)
class Depth(Step, name="depth"):
    """Reads each pixel as a depth. A `metric` one is in metres, and a `relative` one is larger if nearer."""

    kind: Literal["relative", "metric"] | None = None
