"""Finds out how a processor brings a map of logits or depths to a photo's size."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from ptekit.frontend.records.image_steps import Size
from ptekit.frontend.records.processing.regions import ResizeToPhoto

_INTERPOLATIONS: tuple[Literal["bilinear", "bicubic"], ...] = ("bilinear", "bicubic")
_PROBE_MAP = (9, 11)
_PROBE_PHOTO = (23, 31)


def find_resize(
    name: str,
    example: Tensor,
    post_process: Callable[[Tensor, Size], Tensor],
    finish: Callable[[Tensor], Tensor],
) -> ResizeToPhoto | None:
    """Returns the resize of an output that, followed by `finish`, agrees with a processor on a random map."""
    probe = torch.rand(*example.shape[:-2], *_PROBE_MAP, generator=torch.Generator().manual_seed(0))
    expected = post_process(probe, _PROBE_PHOTO)
    for mode in _INTERPOLATIONS:
        resized = torch.nn.functional.interpolate(probe.view(1, -1, *_PROBE_MAP), _PROBE_PHOTO, mode=mode)
        actual = finish(resized[0])
        if actual.shape == expected.shape and torch.allclose(actual.float(), expected.float(), atol=1e-5):
            return ResizeToPhoto(name, mode)
    return None
