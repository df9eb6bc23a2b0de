"""Finds out how a processor scores a detector's boxes, so that an app or the file itself can do the same."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptekit.frontend.records.image_steps import Size
from ptekit.frontend.records.processing.regions import Boxes
from ptekit.frontend.records.processing.scores import Sigmoid, Softmax
from ptekit.frontend.records.processing.step import Step
from ptekit.frontend.tasks.images.outputs import NamedOutputs

# The outputs of a detector that has a fixed number of queries, each with logits and a box.
QUERY_OUTPUTS = ["logits", "pred_boxes"]
_PROBE_PHOTO = (300, 500)


class Found(NamedTuple):
    """A row for each object. A box has the left, top, right and bottom edges."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor

    def rows(self, index: Tensor) -> "Found":
        return Found(*(column[index] for column in self))

    def best_first(self) -> "Found":
        return self.rows(self.scores.argsort(descending=True, stable=True))


def post_process(processor: Any, outputs: NamedOutputs, size: Size, threshold: float) -> Found:
    """Returns the objects that transformers' pipeline finds, in its order."""
    (found,) = processor.post_process_object_detection(outputs, threshold, torch.tensor([size]))
    return Found(found["boxes"], found["scores"], found["labels"])


@dataclass(frozen=True)
class Scoring:
    """A softmax whose last class means no object, or else sigmoids of which the `top_k` are kept."""

    top_k: int | None = None

    def steps(self, logit_count: int, threshold: float) -> list[Step]:
        if self.top_k is None:
            return [Softmax(), Boxes("pred_boxes", no_object_class=logit_count - 1, threshold=threshold)]
        return [Sigmoid(), Boxes("pred_boxes", top_k=self.top_k, threshold=threshold)]

    def best_of_each_query(
        self, outputs: tuple[Tensor, Tensor], height: int, width: int
    ) -> tuple[Tensor, ...]:
        """Returns each query's box in pixels, its best score, and that class as a float."""
        logits, boxes = (output[0] for output in outputs)
        scores = logits.sigmoid() if self.top_k else logits.softmax(-1)[:, :-1]
        return _corners(boxes, height, width), scores.amax(-1), scores.argmax(-1).float()

    def found(self, logits: Tensor, boxes: Tensor, size: Size) -> Found:
        if self.top_k is None:
            return Found(*self.best_of_each_query((logits, boxes), *size))
        scores, pairs = logits.sigmoid().flatten().topk(self.top_k)
        class_count = logits.shape[-1]
        return Found(_corners(boxes[0], *size)[pairs // class_count], scores, pairs % class_count)


def find_scoring(processor: Any, outputs: Mapping[str, Any]) -> Scoring | None:
    """Returns the scoring that agrees with a processor on random outputs of the model's shapes, if any."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(outputs["logits"].shape, generator=generator)
    boxes = torch.rand(outputs["pred_boxes"].shape, generator=generator)
    probe = NamedOutputs({"logits": logits, "pred_boxes": boxes})
    expected = post_process(processor, probe, _PROBE_PHOTO, threshold=0).best_first()
    for scoring in (Scoring(), Scoring(top_k=len(expected.scores))):
        actual = scoring.found(logits, boxes, _PROBE_PHOTO).best_first()
        if all(map(_are_close, actual, expected)):
            return scoring
    return None


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual.float(), expected.float(), atol=1e-3)


def _corners(boxes: Tensor, height: int, width: int) -> Tensor:
    """Turns centres and sizes, as fractions of the image, into edges in its pixels."""
    centres = boxes[:, :2]
    halves = boxes[:, 2:] / 2
    return torch.cat([centres - halves, centres + halves], -1) * torch.tensor(
        [float(width), float(height)] * 2
    )
