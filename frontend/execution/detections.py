"""Reads and compares the results of a detector: a fixed number of boxes, scores and labels for each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ptekit.frontend.eager.detectors import NO_LABEL
from ptekit.frontend.execution import tolerances
from ptekit.frontend.execution.measures import Measure

KEYS = ("boxes", "scores", "labels")
# Two detections of one class are the same if their intersection over union is at least this.
_SAME_BOX = 0.9


@dataclass(frozen=True)
class Detection:
    label: str
    score: float
    # The left, top, right and bottom edges, in the photo's pixels if the input was a photo.
    box: list[float]

    def __str__(self) -> str:
        left, top, right, bottom = self.box
        return f"{self.score:6.1%}  {self.label}, from ({left:.0f}, {top:.0f}) to ({right:.0f}, {bottom:.0f})"


def are_detections(outputs: Sequence[Any]) -> bool:
    if len(outputs) != len(KEYS) or not all(map(torch.is_tensor, outputs)):
        return False
    boxes, scores, labels = outputs
    has_shapes = scores.dim() == 2 and boxes.shape == (*scores.shape, 4) and labels.shape == scores.shape
    return has_shapes and scores.numel() > 0 and scores.is_floating_point() and labels.dtype == torch.int64


def list_detections(
    outputs: Sequence[Tensor], names: Sequence[str], scale: tuple[float, float]
) -> list[Detection]:
    """Lists what was found in the first image. `scale` has the factors for columns and for rows."""
    boxes, scores, labels = (output[0] for output in outputs)
    rows = zip((boxes * torch.tensor(scale * 2)).tolist(), scores.tolist(), labels.tolist(), strict=True)
    return [
        Detection(names[label] if 0 <= label < len(names) else f"class {label}", score, box)
        for box, score, label in rows
        if label != NO_LABEL
    ]


def in_order_of(expected: Sequence[Any], actual: Sequence[Any]) -> list[Any]:
    """Returns `actual`, with detections whose scores differ only by rounding put in the expected order.

    Any other outputs are returned as they are.
    """
    if not (are_detections(expected) and are_detections(actual)) or actual[1].shape != expected[1].shape:
        return list(actual)
    orders = torch.stack([_order(*image) for image in zip(*expected, *actual, strict=True)])
    images = torch.arange(len(orders))[:, None]
    return [output[images, orders] for output in actual]


def _order(
    boxes: Tensor, scores: Tensor, labels: Tensor, our_boxes: Tensor, our_scores: Tensor, our_labels: Tensor
) -> Tensor:
    """Returns, for each expected detection of one image, the row that stands for it."""
    is_tied = (scores[:, None] - our_scores).abs() <= tolerances.FLOAT32 * scores.abs().max()
    distances = (boxes[:, None] - our_boxes).abs().amax(2).float().nan_to_num(torch.inf)
    distances = distances.where(is_tied & (labels[:, None] == our_labels), torch.inf)
    order = torch.full((len(scores),), -1)
    for row in distances.amin(1).argsort(stable=True).tolist():
        distance, nearest = distances[row].min(0)
        if distance.isfinite():
            order[row] = nearest
            distances[:, nearest] = torch.inf
    rows = torch.arange(len(order))
    order[order < 0] = rows[~torch.isin(rows, order)]
    return order


def _unmatched_share(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
    """Returns the share of both sides' detections that the other side lacks."""
    boxes, _, labels = (output.double() for output in expected)
    our_boxes, _, our_labels = (output.double() for output in actual)
    one = boxes[:, :, None]
    other = our_boxes[:, None]
    shared = _area(
        torch.cat([one[..., :2].maximum(other[..., :2]), one[..., 2:].minimum(other[..., 2:])], -1)
    )
    overlaps = shared >= _SAME_BOX * (_area(one) + _area(other) - shared)
    is_same = overlaps & (labels[:, :, None] == our_labels[:, None])
    unmatched = torch.cat([~is_same.any(2)[labels != NO_LABEL], ~is_same.any(1)[our_labels != NO_LABEL]])
    return float(unmatched.double().mean()) if len(unmatched) else 0.0


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).prod(-1)


DETECTION_AGREEMENT = Measure("detection agreement", _unmatched_share, is_agreement=True)
