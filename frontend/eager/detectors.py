"""Gives torchvision's one-stage detectors results of a fixed size, which a program can return."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.safeguards.cpu_calls import traced_for_cpu
from ptekit.exir_ext.suppression import suppress
from ptekit.exir_ext.torch_internals import is_fake

# The label of a row that holds no detection. Its box and its score are 0.
NO_LABEL = -1
_SELECTING = "a detector selects its few candidates on the CPU, where it suppresses them"
# A phone's GPU cannot return a tensor of many more elements than this, so larger scores leave it in parts.
_MOST_LEAVING = 4_000_000

Detections = dict[str, Tensor]
Size = tuple[int, int]


def with_fixed_results(model: torch.nn.Module) -> torch.nn.Module:
    """Wraps a torchvision detector, and returns any other model as it is."""
    detection = sys.modules.get("torchvision.models.detection")
    if detection is None:
        return model
    refuse_two_stages(model)
    for family, wrapper in (
        (detection.ssd.SSD, _Ssd),
        (detection.RetinaNet, _RetinaNet),
        (detection.FCOS, _Fcos),
    ):
        # A subclass with steps of its own is traced as it is written.
        steps = ("forward", "postprocess_detections")
        if all(getattr(type(model), step, None) is getattr(family, step) for step in steps):
            return wrapper(model)
    return model


def refuse_two_stages(model: torch.nn.Module) -> None:
    from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

    if isinstance(model, GeneralizedRCNN):
        raise UsageError(
            f"{type(model).__name__} is a two-stage detector, which ptekit does not export. "
            "It takes torchvision's one-stage detectors: SSD, SSDLite, RetinaNet and FCOS"
        )


def is_unmodified_detector(model: torch.nn.Module) -> bool:
    """Says whether a wrapped detector has only PyTorch's and torchvision's modules, which hide no state."""
    return isinstance(model, _Detector) and all(
        type(module).__module__.startswith(("torch.", "torchvision.")) for module in model.model.modules()
    )


class _Detector(torch.nn.Module):
    """Returns `boxes`, `scores` and `labels`, each with `detections_per_img` rows for each image, best first.

    On real tensors it pads the library's own results, so it serves as the reference for its own trace.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.training = model.training

    def forward(self, images: Tensor | Sequence[Tensor]) -> Detections:
        if self.model.training:
            raise UsageError("the detector is in training mode: call model.eval() first")
        if not is_fake(images if isinstance(images, Tensor) else images[0]):
            return _stacked([self._padded(found) for found in self.model(list(images))])
        batch = images if isinstance(images, Tensor) else _one_batch(images)
        if not all(isinstance(size, int) for size in batch.shape):
            raise UsageError("a detector's anchors need a fixed input: give one, as in --input 1x3x480x640")
        return self._detect(batch)

    def _padded(self, found: Detections) -> Detections:
        missing = self.model.detections_per_img - len(found["scores"])
        return {
            "boxes": F.pad(found["boxes"], (0, 0, 0, missing)),
            "scores": F.pad(found["scores"], (0, missing)),
            "labels": F.pad(found["labels"], (0, missing), value=NO_LABEL),
        }

    def _detect(self, images: Tensor) -> Detections:
        transform = self.model.transform
        resized = torch.stack([transform.resize(transform.normalize(image))[0] for image in images])
        height, width = resized.shape[-2:]
        multiple = transform.size_divisible
        batch = F.pad(resized, (0, -width % multiple, 0, -height % multiple))
        features = self.model.backbone(batch)
        maps = [features] if isinstance(features, Tensor) else list(features.values())
        per_image = self._candidates(batch, maps, (height, width))
        scale = batch.new_tensor([images.shape[-1] / width, images.shape[-2] / height] * 2)
        with traced_for_cpu(_SELECTING):
            return _stacked([self._suppressed(*candidates, scale) for candidates in per_image])

    def _candidates(
        self, batch: Tensor, maps: list[Tensor], size: Size
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Returns the boxes, scores and labels of each image's candidates, in the groups of `suppress`."""
        raise NotImplementedError

    def _suppressed(self, boxes: Tensor, scores: Tensor, labels: Tensor, scale: Tensor) -> Detections:
        model = self.model
        # Several groups are one class each.
        classes = labels if len(labels) == 1 else None
        kept, is_kept = suppress(
            boxes, scores, classes, model.nms_thresh, model.score_thresh, model.detections_per_img
        )
        return {
            "boxes": (boxes.flatten(0, 1).index_select(0, kept) * scale).where(is_kept[:, None], 0),
            "scores": scores.flatten().index_select(0, kept).where(is_kept, 0),
            "labels": labels.flatten().index_select(0, kept).where(is_kept, NO_LABEL),
        }


class _Ssd(_Detector):
    """Its candidates are the best boxes of each class but the background."""

    def _candidates(
        self, batch: Tensor, maps: list[Tensor], size: Size
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        from torchvision.models.detection.image_list import ImageList

        model = self.model
        (anchors,) = model.anchor_generator(ImageList(batch, [size]), maps)
        outputs = model.head(maps)
        by_class = outputs["cls_logits"].softmax(-1).transpose(1, 2)[:, 1:]
        class_count = by_class.shape[1]
        count = min(model.topk_candidates, len(anchors))
        labels = torch.arange(1, class_count + 1).repeat_interleave(count).view(class_count, count)
        candidates = []
        for offsets, scores in zip(outputs["bbox_regression"], by_class, strict=True):
            boxes = _clipped(model.box_coder.decode_single(offsets, anchors), size)
            with traced_for_cpu(_SELECTING):
                best, chosen = scores.topk(count)
                candidates.append((boxes.index_select(0, chosen.flatten()).view(-1, count, 4), best, labels))
        return candidates


class _RetinaNet(_Detector):
    """Its candidates are the best pairs of a box and a class, on each level of the feature pyramid."""

    def _candidates(
        self, batch: Tensor, maps: list[Tensor], size: Size
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        grids = [level.shape[-2:] for level in maps]
        strides = [[batch.shape[-2] // rows, batch.shape[-1] // columns] for rows, columns in grids]
        by_image: list[list[tuple[Tensor, Tensor, Tensor]]] = [[] for _ in range(len(batch))]
        for level, anchors in zip(
            maps, self.model.anchor_generator.grid_anchors(grids, strides), strict=True
        ):
            outputs = self.model.head([level])
            scores = self._scores(outputs)
            for image, levels in enumerate(by_image):
                boxes = _clipped(self._decoded(outputs["bbox_regression"][image], anchors), size)
                levels.append(self._best_pairs(boxes, scores[image]))
        with traced_for_cpu(_SELECTING):
            joined = [[torch.cat(parts)[None] for parts in zip(*levels, strict=True)] for levels in by_image]
        return [(boxes, scores, labels) for boxes, scores, labels in joined]

    def _scores(self, outputs: dict[str, Tensor]) -> Tensor:
        return outputs["cls_logits"].sigmoid()

    def _decoded(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        return self.model.box_coder.decode_single(offsets, anchors)

    def _best_pairs(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        box_count, class_count = scores.shape
        count = min(self.model.topk_candidates, box_count * class_count)
        best_of_boxes = scores.amax(1)
        parts = scores.split(_MOST_LEAVING // class_count) if scores.numel() > _MOST_LEAVING else None
        with traced_for_cpu(_SELECTING):
            scores = torch.cat(parts) if parts else scores
            if box_count > count:
                # The best pairs belong to the boxes whose own best pairs are best, so those are searched.
                chosen = best_of_boxes.topk(count).indices
                boxes = boxes.index_select(0, chosen)
                scores = scores.index_select(0, chosen)
            best, pairs = scores.flatten().topk(count)
            rows = pairs.div(class_count, rounding_mode="floor")
            return boxes.index_select(0, rows), best, pairs - rows * class_count


class _Fcos(_RetinaNet):
    def _scores(self, outputs: dict[str, Tensor]) -> Tensor:
        return (outputs["cls_logits"].sigmoid() * outputs["bbox_ctrness"].sigmoid()).sqrt()

    def _decoded(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        return self.model.box_coder.decode(offsets, anchors)


def _one_batch(images: Sequence[Tensor]) -> Tensor:
    if len({str(image.shape) for image in images}) > 1:
        raise UsageError("a detector's images must all have one size")
    return torch.stack(list(images))


def _clipped(boxes: Tensor, size: Size) -> Tensor:
    height, width = size
    return boxes.clamp(min=0).minimum(boxes.new_tensor([width, height] * 2))


def _stacked(per_image: list[Detections]) -> Detections:
    return {key: torch.stack([found[key] for found in per_image]) for key in per_image[0]}
