"""Greedy non-maximum suppression, as one operator whose results have fixed sizes.

Each step keeps the best box that remains, and drops those that overlap it. No number of parallel rounds does
that for every chain of overlaps, so `program/suppression_loop.py` makes a loop of `pick_best` in the file.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# A step costs time in proportion to the number of boxes, and there is a step for each box that is kept.
MAX_BOXES = 2**16
# Up to this many boxes, torchvision keeps classes apart by moving their boxes, which rounds the coordinates.
_MOST_MOVED_BOXES = 1000
_DROPPED = -math.inf


class Candidates(NamedTuple):
    """What is the same in every step. Each tensor has a row for each group, and a column for each box."""

    left: Tensor
    top: Tensor
    right: Tensor
    bottom: Tensor
    area: Tensor
    classes: Tensor


@torch.library.custom_op("ptekit::suppress", mutates_args=())
def _suppress(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: float,
    score_threshold: float | None = None,
    count: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the flat positions of the boxes that are kept, best first, and which of those are not padding.

    Args:
        boxes: The corners, of shape [groups, boxes, 4]. A box suppresses only those of its own group.
        scores: The scores, of shape [groups, boxes]. Of two equal ones, the first is the better.
        classes: If given, a box suppresses only those of its own class. Its shape is that of `scores`.
        iou_threshold: A box is dropped if its intersection over union with a kept box is above this.
        score_threshold: If given, only the boxes with a higher score take part.
        count: The length of the results. By default it is the number of boxes. Padding has the position 0.
    """
    positions = torch.full((scores.numel() if count is None else count,), -1)
    if scores.numel():
        remaining, candidates = prepare(boxes, scores, classes, score_threshold, scores.shape[1])
        for step in range(len(positions)):
            remaining, positions[step] = pick_best(remaining, candidates, iou_threshold)
            if positions[step] < 0:
                break
    return positions.clamp(min=0), positions >= 0


@_suppress.register_fake
def _suppress_shapes(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: float,
    score_threshold: float | None = None,
    count: int | None = None,
) -> tuple[Tensor, Tensor]:
    shape = (scores.numel() if count is None else count,)
    return scores.new_empty(shape, dtype=torch.int64), scores.new_empty(shape, dtype=torch.bool)


suppress = torch.ops.ptekit.suppress.default


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, classes: Tensor | None = None) -> Tensor:
    """Computes `torchvision.ops.nms`, or with `classes`, `torchvision.ops.batched_nms`."""
    if isinstance(scores.numel(), int) and not scores.numel():
        return torch.arange(0)
    grouped_classes = None if classes is None else classes[None]
    positions, is_kept = suppress(boxes[None], scores[None], grouped_classes, iou_threshold)
    return positions.masked_select(is_kept)


def prepare(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, score_threshold: float | None, width: int
) -> tuple[Tensor, Candidates]:
    """Returns the scores and the candidates for the first step, with each group padded to `width` boxes."""
    box_count = scores.shape[1]
    if score_threshold is None:
        remaining = scores.clamp(min=torch.finfo(scores.dtype).min)
    else:
        remaining = scores.where(scores > score_threshold, _DROPPED)
    remaining = _padded(remaining, width, _DROPPED)
    boxes = _padded(boxes, width, _DROPPED)
    if classes is None:
        classes = remaining.new_zeros(remaining.shape[0], 0, dtype=torch.int64)
    else:
        classes = _padded(classes, width, 0)
        are_few = torch.full((), box_count) <= _MOST_MOVED_BOXES
        offsets = classes.to(boxes.dtype) * (boxes.max() + 1)
        boxes = boxes + offsets.where(are_few, 0)[..., None]
        classes = classes.where(~are_few, 0)
    left, top, right, bottom = (boxes[..., corner].contiguous() for corner in range(4))
    return remaining, Candidates(left, top, right, bottom, (right - left) * (bottom - top), classes)


def _padded(x: Tensor, width: int, fill: float) -> Tensor:
    if isinstance(x.shape[1], int) and x.shape[1] == width:
        return x
    amounts = [0, 0] * (x.dim() - 2) + [0, width - x.shape[1]]
    # The view has plain integers for its sizes, as a loop needs.
    return F.pad(x, amounts, value=fill).view(x.shape[0], width, *x.shape[2:])


def pick_best(remaining: Tensor, tensors: Sequence[Tensor], iou_threshold: float) -> tuple[Tensor, Tensor]:
    """Makes one step. Returns the scores that then remain, and the kept box's position, or -1 if none is."""
    groups, width = remaining.shape
    best_of_groups, columns = remaining.max(1)
    best, group = best_of_groups.max(0, keepdim=True)
    column = columns.index_select(0, group)

    def row(x: Tensor) -> Tensor:
        return x if groups == 1 else x.index_select(0, group)

    others = Candidates(*map(row, tensors))
    kept = Candidates(*(x.index_select(1, column) if x.shape[1] else x for x in others))
    shared_width = (others.right.minimum(kept.right) - others.left.maximum(kept.left)).clamp(min=0)
    shared_height = (others.bottom.minimum(kept.bottom) - others.top.maximum(kept.top)).clamp(min=0)
    shared = shared_width * shared_height
    overlaps = shared / (kept.area + others.area - shared) > _rounded_down(iou_threshold, shared.dtype)
    if others.classes.shape[1]:
        overlaps = overlaps & (others.classes == kept.classes)
    # A box with no area does not overlap itself.
    scores = row(remaining).masked_fill(overlaps, _DROPPED).scatter(1, column[None], _DROPPED)
    remaining = scores if groups == 1 else remaining.index_put((group,), scores)
    return remaining, (group * width + column).masked_fill(best == _DROPPED, -1)


def _rounded_down(threshold: float, dtype: torch.dtype) -> float:
    """Returns a number with which a comparison in `dtype` gives what torchvision's, in float64, does."""
    rounded = np.float32(threshold)
    if dtype != torch.float32 or float(rounded) <= threshold:
        return threshold
    return float(np.nextafter(rounded, np.float32(-math.inf)))
