"""Finds the steps that do what a transformers image processor does, pixel for pixel.

Processors interpret the same settings in different ways. So each candidate list of steps is compared with the
processor itself, on probe images. If none matches, the file records why photos cannot be prepared.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from ptekit.exir_ext.errors import first_line
from ptekit.frontend.records.image_steps import (
    INTERPOLATIONS,
    TORCH_INTERPOLATIONS,
    Crop,
    Pad,
    Resize,
    ReverseChannels,
    Size,
    Step,
    apply_steps,
    as_image,
    sizes_through,
)
from ptekit.frontend.records.preprocessing import Preprocessing

# A processor that keeps a photo's proportions is exported at the size that it gives to a camera's 4:3.
_USUAL_PHOTO = (480, 640)
# Tall, small, wide, square and large images reveal rounding, padding and size limits.
_PROBES = (_USUAL_PHOTO, (457, 301), (67, 61), (211, 1103), (350, 350), (1403, 1511))
# The largest difference, in levels out of 255. It allows for float32 rounding alone.
_TOLERANCE_LEVELS = 0.05
# These settings are never the reason for a mismatch, or do nothing to an RGB photo.
_PLAIN_STEPS = (
    "do_resize",
    "do_center_crop",
    "do_rescale",
    "do_normalize",
    "do_flip_channel_order",
    "do_convert_rgb",
    "do_convert_annotations",
    "do_reduce_labels",
)


@dataclass(frozen=True)
class ProcessorMatch:
    preprocessing: Preprocessing
    # The size of the processor's output for a usual photo, or None if it fails on one.
    size: Size | None = None


@dataclass(frozen=True)
class _Probe:
    pixels: torch.Tensor
    size: Size
    # The processor's output for `pixels`.
    expected: torch.Tensor
    has_masked_padding: bool


def match_processor(processor: Any, channels: int) -> ProcessorMatch:
    """Returns the preprocessing that reproduces a processor, or one that says why none does."""
    name = type(processor).__name__
    try:
        probes = [_probe(processor, _noise(channels, size)) for size in _PROBES]
        normalization = _measure_normalization(processor, channels)
    except Exception as error:
        return ProcessorMatch(
            Preprocessing(refusal=f"its {name} fails on a photo alone ({first_line(error)})")
        )
    size = (probes[0].expected.shape[-2], probes[0].expected.shape[-1])
    if any(probe.has_masked_padding for probe in probes):
        refusal = (
            f"its {name} pads photos (do_pad), and the model needs the pixel_mask that marks the padding"
        )
        return ProcessorMatch(Preprocessing(refusal=refusal), size)
    settings = processor.to_dict()
    # Pillow and PyTorch can agree on every probe, and still differ on another size.
    resizers = ["pillow"] if getattr(processor, "backend", "pil") == "pil" else ["torch", "torch-float"]
    for steps in _candidate_steps(settings, resizers, normalization):
        candidate = replace(normalization, steps=steps)
        has_sizes = all(sizes_through(steps, probe.size)[-1] == probe.expected.shape[-2:] for probe in probes)
        if has_sizes and all(_agrees(candidate, steps, probe) for probe in probes):
            return ProcessorMatch(candidate, size)
    unusual = [
        key
        for key, is_enabled in settings.items()
        if key.startswith("do_") and is_enabled and key not in _PLAIN_STEPS
    ]
    step = " or ".join(unusual) or "how it resizes and crops"
    refusal = f"its {name} has a step that ptekit cannot repeat ({step})"
    return ProcessorMatch(Preprocessing(refusal=refusal), size)


def _noise(channels: int, size: Size) -> torch.Tensor:
    """Returns a random image with a white top margin, which some processors of documents would cut off."""
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (channels, *size), generator=generator, dtype=torch.uint8)
    pixels[:, : size[0] // 8] = 255
    return pixels


def _probe(processor: Any, pixels: torch.Tensor) -> _Probe:
    result = processor(images=as_image(pixels), return_tensors="pt")
    values = result["pixel_values"]
    has_masked_padding = "pixel_mask" in result and not result["pixel_mask"].all()
    size = (pixels.shape[1], pixels.shape[2])
    expected = values.reshape(len(pixels), *values.shape[-2:])
    return _Probe(pixels, size, expected, has_masked_padding)


def _measure_normalization(processor: Any, channels: int) -> Preprocessing:
    """Measures the mean and std on a black image and a white one.

    The settings would not do, since some processors shift their pixels, or divide twice.
    """

    def middle_pixel(level: int) -> torch.Tensor:
        values = _probe(processor, torch.full((channels, 256, 256), level, dtype=torch.uint8)).expected
        return values[:, values.shape[1] // 2, values.shape[2] // 2].double()

    def rounded(numbers: torch.Tensor) -> list[float]:
        # Adding zero turns -0.0 into 0.0.
        return [float(f"{number:.6g}") + 0.0 for number in numbers.tolist()]

    black = middle_pixel(0)
    std = 1 / (middle_pixel(255) - black)
    return Preprocessing(rounded(-black * std), rounded(std))


def _agrees(candidate: Preprocessing, steps: Sequence[Step], probe: _Probe) -> bool:
    error = candidate.normalized(apply_steps(steps, probe.pixels, probe.size)) - probe.expected
    levels = error * torch.tensor(candidate.std).view(-1, 1, 1) * 255
    return bool(levels.abs().max() <= _TOLERANCE_LEVELS)


def _candidate_steps(
    settings: Mapping[str, Any], resizers: Sequence[str], normalization: Preprocessing
) -> Iterator[list[Step]]:
    """Yields the lists of steps that the settings could mean, the likeliest first."""
    orders: list[list[Step]] = [[], [ReverseChannels()]]
    if settings.get("do_flip_channel_order"):
        orders.reverse()
    pads: list[list[Step]] = [[]]
    padded = _sides(settings.get("pad_size")) if settings.get("do_pad") else None
    if padded:
        # Most processors pad with zeros after they normalize, which equals padding with the mean before.
        pads = [[Pad(*padded, [255 * mean for mean in normalization.mean])], [Pad(*padded)]]
    for order, resizing, pad in product(orders, _candidate_resizes_and_crops(settings, resizers), pads):
        yield [*resizing, *order, *pad]


def _candidate_resizes_and_crops(
    settings: Mapping[str, Any], resizers: Sequence[str]
) -> Iterator[list[Step]]:
    cropped = _sides(settings.get("crop_size")) if settings.get("do_center_crop") else None
    crops: list[Step] = [Crop(*cropped)] if cropped else []
    if settings.get("do_resize"):
        resample = settings.get("resample")
        interpolation = INTERPOLATIONS[resample] if isinstance(resample, int) else "bilinear"
        for resize, resizer in product(_candidate_resizes(settings), resizers):
            if resizer != "pillow" and interpolation not in TORCH_INTERPOLATIONS:
                continue
            resize = replace(resize, interpolation=interpolation, resizer=resizer)
            yield [resize, *crops]
            if resizer != "pillow" and interpolation != "lanczos":
                yield [replace(resize, antialias=False), *crops]
            if settings.get("crop_pct") and (side := (settings.get("size") or {}).get("shortest_edge")):
                # ConvNeXt's resize includes a crop.
                yield [resize, Crop(side, side)]
    yield crops


def _candidate_resizes(settings: Mapping[str, Any]) -> Iterator[Resize]:
    size = settings.get("size") or {}
    shortest = size.get("shortest_edge")
    longest = size.get("longest_edge")
    crop_fraction = settings.get("crop_pct")
    divisor = settings.get("size_divisor") or 1
    resizes = []
    if sides := _sides(size):
        multiple = settings.get("ensure_multiple_of")
        resizes.append(Resize(*sides))
        if isinstance(multiple, int):
            # DPT and Depth Anything resize in this way.
            fit = "nearer" if settings.get("keep_aspect_ratio") else "stretch"
            resizes.append(Resize(*sides, fit, multiple=multiple, multiple_rounding="half-even"))
        if crop_fraction:
            resizes.append(Resize(int(sides[0] / crop_fraction), int(sides[1] / crop_fraction), "cover"))
    if size.get("max_height") and size.get("max_width"):
        resizes.append(Resize(size["max_height"], size["max_width"], "within"))
    if shortest:
        # LeViT's resize leaves room for a crop of 224 in 256, whatever its settings are.
        enlarged = int(shortest / crop_fraction) if crop_fraction else int(256 / 224 * shortest)
        resizes.append(Resize(shortest, shortest, "cover", longest=longest))
        resizes.append(Resize(enlarged, enlarged, "cover"))
        resizes.append(Resize(shortest, shortest))
    elif longest:
        resizes.append(Resize(longest, longest, fit="within", rounding="half-up"))
    yield from resizes
    resizes.append(Resize(1, 1, "keep"))
    for resize in resizes:
        if divisor > 1:
            yield replace(resize, multiple=divisor, multiple_rounding="up")
            yield replace(resize, multiple=divisor)
        # YOLOS has this divisor in its code.
        yield replace(resize, multiple=16)


def _sides(size: Mapping[str, int] | None) -> Size | None:
    if size and size.get("height") and size.get("width"):
        return size["height"], size["width"]
    return None


def at_size(preprocessing: Preprocessing, size: Size, *, is_dynamic: bool) -> Preprocessing:
    """Adapts a processor's steps to an input whose size, or largest size, the user chose."""
    steps = preprocessing.steps
    if not steps or sizes_through(steps, size)[-1] == size:
        return preprocessing
    output_sizes = {sizes_through(steps, probe)[-1] for probe in _PROBES}
    if len(output_sizes) == 1:
        output_size = output_sizes.pop()
        return replace(preprocessing, steps=[_scaled(step, output_size, size) for step in steps])
    if is_dynamic:
        return preprocessing
    # The processor keeps proportions, so only a photo with those of the input will fit.
    return replace(preprocessing, steps=[_fitted_within(step, size) for step in steps])


def _fitted_within(step: Step, size: Size) -> Step:
    if not isinstance(step, Resize):
        return step
    return replace(step, height=size[0], width=size[1], fit="within", rounding="half-even", multiple=1)


def _scaled(step: Step, old_size: Size, new_size: Size) -> Step:
    if isinstance(step, ReverseChannels):
        return step
    height = math.floor(step.height * new_size[0] / old_size[0])
    width = math.floor(step.width * new_size[1] / old_size[1])
    return replace(step, height=max(height, 1), width=max(width, 1))
