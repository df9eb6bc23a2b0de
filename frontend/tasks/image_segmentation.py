"""`image-segmentation`: the regions of a photo, by class or, for a model with queries, by object."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.execution.measures import Measure, Outputs
from ptekit.frontend.records.image_steps import Size
from ptekit.frontend.records.processing.images import ProcessorMethod
from ptekit.frontend.records.processing.regions import SemanticMasks
from ptekit.frontend.sources.inputs.datasets import Kind
from ptekit.frontend.tasks import REACT_NATIVE
from ptekit.frontend.tasks.base.classes import label_at
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Task
from ptekit.frontend.tasks.images.maps import find_resize
from ptekit.frontend.tasks.images.outputs import NamedOutputs
from ptekit.frontend.tasks.images.pictures import closing_lines, draw_masks, save_result
from ptekit.frontend.tasks.images.preparing import Head, prepare_image_task
from ptekit.frontend.tasks.images.react_native import Adapter
from ptekit.frontend.tasks.images.running import Evaluator, FileRun

_HEADS = ("SemanticSegmentation", "UniversalSegmentation", "InstanceSegmentation")
_SEMANTIC = "semantic"
# transformers' pipeline takes the first of these that a processor has, with these thresholds.
_SUBTASKS = ("panoptic", "instance", _SEMANTIC)
_THRESHOLDS = {"threshold": 0.9, "mask_threshold": 0.5, "overlap_mask_area_threshold": 0.5}
# A processor resizes every map to the photo. For 150 classes and 12 megapixels, that would take 7 GB.
_MOST_RESIZED_ELEMENTS = 2**28
_NO_SEGMENT = -1
_ANY_PHOTO = (64, 64)


@dataclass(frozen=True)
class Segment:
    label: str
    # A semantic segment has no score.
    score: float | None
    pixels: int


@dataclass(frozen=True)
class Segmentation:
    runner: str
    subtask: str
    height: int
    width: int
    # These are in the pipeline's order.
    segments: list[Segment]
    picture: str | None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        lines = [f"{counted(len(self.segments), f'{self.subtask} segment')}, by their share of the photo"]
        for segment in sorted(self.segments, key=lambda segment: -segment.pixels):
            score = "" if segment.score is None else f", with a score of {segment.score:.4f}"
            lines.append(f"{segment.pixels / (self.height * self.width):<16.1%}{segment.label}{score}")
        return "\n".join([*lines, *closing_lines(self.runner, self.picture)])


class _Regions(NamedTuple):
    # Each pixel's place in the two lists, or `_NO_SEGMENT`.
    places: Tensor
    classes: list[int]
    scores: list[float | None]

    def class_of_each_pixel(self) -> Tensor:
        return torch.tensor([*self.classes, _NO_SEGMENT])[self.places]


def prepare(request: TaskRequest) -> PreparedTask:
    return prepare_image_task(request, _HEADS, _find_head)


def run(session: Session) -> Segmentation:
    subtask = session.record.settings["subtask"]
    if subtask == _SEMANTIC and session.query.threshold is not None:
        raise UsageError(f"{session.program} gives every pixel a class, with no score: leave out --threshold")
    file = FileRun(session)
    regions = _regions(session, file.processor, file.outputs, file.photo.size)
    labels = [label_at(session, index) for index in regions.classes]
    counts = (regions.places.flatten() + 1).bincount(minlength=len(labels) + 1)[1:].tolist()
    arrays = {"segmentation": regions.places.int().numpy(), "labels": np.array(labels, dtype=str)}
    draw = partial(draw_masks, file.photo.pixels, regions.places, labels)
    picture = save_result(session.query.picture, draw, arrays)
    segments = list(map(Segment, labels, regions.scores, counts))
    return Segmentation(session.runs_on, subtask, *file.photo.size, segments, picture)


def _method_name(subtask: str) -> str:
    return f"post_process_{subtask}_segmentation"


def _find_head(request: TaskRequest, processor: Any, outputs: Mapping[str, Any]) -> Head:
    kind = type(processor).__name__
    subtask = next((name for name in _SUBTASKS if hasattr(processor, _method_name(name))), None)
    if subtask is None:
        raise Refusal(f"its {kind} cannot turn outputs into masks")
    names = NamedOutputs.read_by(lambda named: _post_process(processor, subtask, named, _ANY_PHOTO), outputs)
    settings = {"subtask": subtask, "maps": max(outputs[name].shape[1] for name in names)}

    def classes_for(logits: Tensor, size: Size) -> Tensor:
        return _post_process(processor, subtask, NamedOutputs({"logits": logits}), size).class_of_each_pixel()

    resize = None
    if subtask == _SEMANTIC and names == ["logits"]:
        resize = find_resize("logits", outputs["logits"], classes_for, lambda logits: logits.argmax(0))
    if resize is None:
        require(
            request.runner != REACT_NATIVE,
            f"{REACT_NATIVE} takes a map for each class, and its masks are {subtask}",
        )
        arguments = {} if subtask == _SEMANTIC else _THRESHOLDS
        return Head(names, [ProcessorMethod(kind, _method_name(subtask), arguments)], settings=settings)

    def at_input_size(logits: Tensor, height: int, width: int) -> Tensor:
        return torch.nn.functional.interpolate(logits, (height, width), mode=resize.interpolation)

    adapter = Adapter(names, at_input_size) if request.runner == REACT_NATIVE else None
    return Head(names, [resize, SemanticMasks()], adapter, settings)


def _regions(session: Session, processor: Any, outputs: NamedOutputs, size: Size) -> _Regions:
    """Returns the regions at the photo's size. Those of a very large one are found at a smaller size."""
    settings = session.record.settings
    scale = min(math.sqrt(_MOST_RESIZED_ELEMENTS / (settings["maps"] * math.prod(size))), 1)
    height, width = (math.ceil(side * scale) for side in size)
    regions = _post_process(processor, settings["subtask"], outputs, (height, width), session.query.threshold)
    if (height, width) == size:
        return regions
    places = torch.nn.functional.interpolate(regions.places[None, None].float(), size, mode="nearest-exact")
    return regions._replace(places=places[0, 0].long())


def _post_process(
    processor: Any, subtask: str, outputs: NamedOutputs, size: Size, threshold: float | None = None
) -> _Regions:
    method = getattr(processor, _method_name(subtask))
    if subtask == _SEMANTIC:
        (class_map,) = method(outputs, target_sizes=[size])
        classes, places = class_map.unique(return_inverse=True)
        return _Regions(places, classes.tolist(), [None] * len(classes))
    thresholds = _THRESHOLDS if threshold is None else {**_THRESHOLDS, "threshold": threshold}
    (result,) = method(outputs, target_sizes=[size], **thresholds)
    segments = result["segments_info"]
    places = torch.full(size, _NO_SEGMENT)
    for place, segment in enumerate(segments):
        places[result["segmentation"] == segment["id"]] = place
    return _Regions(
        places, [segment["label_id"] for segment in segments], [segment["score"] for segment in segments]
    )


def _compare(session: Session, file: FileRun, processor: Any, outputs: NamedOutputs) -> Outputs:
    expected = _regions(session, processor, outputs, file.photo.size)
    actual = _regions(session, file.processor, file.outputs, file.photo.size)
    return Outputs(expected.class_of_each_pixel(), actual.class_of_each_pixel())


def _share_of_other_classes(expected: Tensor, actual: Tensor) -> float:
    return int((expected != actual).sum()) / expected.numel()


PIXEL_AGREEMENT = Measure("pixel agreement", _share_of_other_classes, is_agreement=True)
TASK = Task(
    prepare,
    run,
    takes=Kind.PHOTO,
    draws=True,
    has_image_size=True,
    has_threshold=True,
    has_tokenizer=False,
    runners=[REACT_NATIVE],
    measure=PIXEL_AGREEMENT,
    evaluator=partial(Evaluator, _HEADS, _compare),
)
